"""A round under secure aggregation: add up the padded uploads, store that sum, and only then have it opened."""

import time
from contextlib import closing
from functools import partial

import numpy as np
import torch
from torch import Tensor

from pleura_coordinator.state.runs import PaddedSum
from pleura_coordinator.training.active_run import GRACE_SECONDS, ActiveRun, RunEnded
from pleura_coordinator.training.rounds import Rounds, retry_seconds
from pleura_coordinator.transport.messaging import Exchange
from pleura_shared.errors import PleuraError
from pleura_shared.protocol.messages import PaddedUpdate, Round, Seed, SeedRequest
from pleura_shared.protocol.secure_aggregation import WORD, seed_holder, unpad

_NEXT_OPENER_SECONDS = 3


class SecureSum:
    def __init__(self, run: ActiveRun, rounds: Rounds) -> None:
        self._run, self._rounds = run, rounds

    def collect(self, number: int) -> tuple[Tensor, list[str]]:
        """The sum of the sites' contributions, and whose they are."""
        # Once a box may have been opened, only that attempt may finish: two sums could be subtracted.
        padded = self._stored(number)
        if padded is None:
            padded = self._add_uploads(number)
            self._run.folder.write_padded_sum(number, padded)
        total = unpad(np.frombuffer(padded.total, WORD), self._seed(number, padded))
        return torch.from_numpy(total), list(padded.peers)

    def _stored(self, number: int) -> PaddedSum | None:
        try:
            return self._run.folder.read_padded_sum(number)
        except PleuraError as error:
            raise RunEnded("failed", str(error)) from error

    def _add_uploads(self, number: int) -> PaddedSum:
        """Pads cancel only if every site that was asked has answered."""
        began = time.monotonic()
        while True:
            sites = self._rounds.select_sites(number, began)
            peers = {site: self._run.state.exchange_keys[site] for site in sorted(sites)}
            asked = self._rounds.instruction(number, peers)
            uploads = self._rounds.attempt(asked, sites, PaddedUpdate, partial(_check_shape, asked))
            if uploads.keys() == sites:
                break
        total = sum(np.frombuffer(upload.weights, WORD) for upload in uploads.values())
        return PaddedSum(peers=peers, boxes=uploads[seed_holder(peers)].boxes, total=np.asarray(total, WORD).tobytes())

    def _seed(self, number: int, padded: PaddedSum) -> bytes:
        """Any one peer can open its box. Another is asked every few seconds, until one does."""
        run, began = self._run, time.monotonic()

        def request(site: str) -> SeedRequest:
            return SeedRequest(plan=run.state.plan, number=number, peers=padded.peers, box=padded.boxes[site])

        with closing(Exchange(run.sites, request)) as exchange:
            while True:
                waited = time.monotonic() - began
                online = sorted(run.sites.online().keys() & padded.peers.keys())
                openers = 1 + int(waited / _NEXT_OPENER_SECONDS)
                exchange.advance(online[:openers])
                for site, reply in list(exchange.replies.items()):
                    if isinstance(reply, Seed) and (reply.run, reply.number) == (run.state.plan.run, number):
                        return reply.seed
                    exchange.ask_again(site, retry_seconds(waited))
                if waited > GRACE_SECONDS:
                    run.stall(f"Round {number} is waiting for any one of: {', '.join(padded.peers)}.")
                run.tick()


def _check_shape(asked: Round, site: str, upload: PaddedUpdate) -> None:
    has_a_word_a_weight = len(upload.weights) == 2 * len(asked.weights)  # 64 bits for each float32
    boxes_due = set(asked.peers) if site == seed_holder(asked.peers) else set()
    if not has_a_word_a_weight or set(upload.boxes) != boxes_due:
        raise ValueError("it sent a padded update of the wrong shape")
