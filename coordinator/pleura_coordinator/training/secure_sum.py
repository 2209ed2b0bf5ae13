"""A round under secure aggregation: add up the padded uploads, store that sum, and only then have it opened."""

import secrets
import time
from contextlib import closing
from functools import partial

import torch
from torch import Tensor

from pleura_coordinator.state.runs import PaddedSum
from pleura_coordinator.training.active_run import GRACE_SECONDS, ActiveRun, RunEnded, retry_seconds
from pleura_coordinator.training.rounds import Rounds
from pleura_coordinator.transport.messaging import Exchange
from pleura_shared.errors import PleuraError
from pleura_shared.protocol.messages import NONCE_BYTES, KeyRequest, PaddedUpdate, PadKeys, Round, SeedRequest, Seeds
from pleura_shared.protocol.secure_aggregation import add_up, unpad

_NEXT_OPENER_SECONDS = 3
_KEYS_SECONDS = 60  # after which a site that is online, but has not sent its keys, counts as dropped too
Revealed = dict[str, dict[str, bytes]]  # by site in a sum: the keys of its pads with those that are not


class SecureSum:
    def __init__(self, run: ActiveRun, rounds: Rounds) -> None:
        self._run, self._rounds = run, rounds

    def collect(self, number: int) -> tuple[Tensor, list[str]]:
        """The sum of the sites' contributions, and whose they are."""
        # Once a box may have been opened, only that sum may finish: two sums could be subtracted.
        padded = self._stored(number)
        if padded is None:
            padded = self._add_uploads(number)
            self._run.folder.write_padded_sum(number, padded)
        return torch.from_numpy(unpad(padded.total, self._seeds(number, padded))), list(padded.boxes)

    def _stored(self, number: int) -> PaddedSum | None:
        try:
            return self._run.folder.read_padded_sum(number)
        except PleuraError as error:
            raise RunEnded("failed", str(error)) from error

    def _add_uploads(self, number: int) -> PaddedSum:
        """The sites upload again only if less than a quorum of them is left."""
        began, revealed = time.monotonic(), Revealed()
        while not revealed:
            sites = self._rounds.select_sites(number, began)
            peers = {site: self._run.state.exchange_keys[site] for site in sorted(sites)}
            # Keys that an earlier attempt revealed, perhaps before a restart, must fit no pad of this one.
            nonce = secrets.token_bytes(NONCE_BYTES)
            asked = self._rounds.instruction(number, peers).model_copy(update={"nonce": nonce})
            uploads = self._rounds.attempt(asked, sites, PaddedUpdate, partial(_check_shape, asked))
            revealed = self._recover(asked, set(uploads))
        summed = sorted(revealed)
        return PaddedSum(
            peers=peers,
            nonce=nonce,
            boxes={opener: {site: uploads[site].boxes[opener] for site in summed} for opener in summed},
            total=add_up({site: uploads[site].weights for site in summed}, revealed),
        )

    def _recover(self, asked: Round, remaining: set[str]) -> Revealed:
        """Empty if no quorum remains. A site that has uploaded, but does not send its keys, has dropped out too."""
        if remaining == asked.peers.keys():
            return {site: {} for site in remaining}
        while len(remaining) >= self._run.state.quorum:
            revealed = self._keys(asked, remaining)
            if revealed.keys() == remaining:
                return revealed
            remaining = set(revealed)
        return {}

    def _keys(self, asked: Round, remaining: set[str]) -> Revealed:
        dropped, deadline = asked.peers.keys() - remaining, time.monotonic() + _KEYS_SECONDS
        request = KeyRequest(
            plan=asked.plan, number=asked.number, peers=asked.peers, nonce=asked.nonce, dropped=tuple(sorted(dropped))
        )
        with closing(Exchange(self._run.sites, lambda _: request)) as exchange:
            while exchange.advance(remaining) and time.monotonic() < deadline:
                self._run.tick()
        return {
            site: reply.keys
            for site, reply in exchange.replies.items()
            if isinstance(reply, PadKeys) and self._is_of_round(reply, asked.number) and reply.keys.keys() == dropped
        }

    def _seeds(self, number: int, padded: PaddedSum) -> list[bytes]:
        """Any one site in the sum can open its boxes. Another is asked every few seconds, until one does."""
        run, began = self._run, time.monotonic()

        def request(site: str) -> SeedRequest:
            boxes = padded.boxes_for(site)
            return SeedRequest(plan=run.state.plan, number=number, peers=padded.peers, nonce=padded.nonce, boxes=boxes)

        with closing(Exchange(run.sites, request)) as exchange:
            while True:
                waited = time.monotonic() - began
                online = sorted(run.sites.online().keys() & padded.boxes.keys())
                openers = 1 + int(waited / _NEXT_OPENER_SECONDS)
                exchange.advance(online[:openers])
                for site, reply in list(exchange.replies.items()):
                    due = padded.boxes_for(site).keys()
                    if isinstance(reply, Seeds) and self._is_of_round(reply, number) and reply.seeds.keys() == due:
                        return list(reply.seeds.values())
                    exchange.ask_again(site, retry_seconds(waited))
                if waited > GRACE_SECONDS:
                    run.stall(f"Round {number} is waiting for any one of: {', '.join(padded.boxes)}.")
                run.tick()

    def _is_of_round(self, reply: PadKeys | Seeds, number: int) -> bool:
        return (reply.run, reply.number) == (self._run.state.plan.run, number)


def _check_shape(asked: Round, _site: str, upload: PaddedUpdate) -> None:
    has_a_word_a_weight = len(upload.weights) == 2 * len(asked.weights)  # 64 bits for each float32
    if not has_a_word_a_weight or upload.boxes.keys() != asked.peers.keys():
        raise ValueError("it sent a padded update of the wrong shape")
