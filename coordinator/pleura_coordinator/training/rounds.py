"""One round: choose the sites, send them the weights, and get the sum of their steps."""

import time
from contextlib import closing

import numpy as np
import torch
from torch import Tensor

from pleura_coordinator.state.runs import Sealed, reasons
from pleura_coordinator.training import active_run as live
from pleura_coordinator.training.active_run import LiveRun, reason
from pleura_coordinator.training.aggregation import Aggregator
from pleura_coordinator.training.site_selection import Recruiter
from pleura_coordinator.transport.messaging import Exchange
from pleura_shared.model import weights
from pleura_shared.protocol import secure_aggregation as masking
from pleura_shared.protocol.messages import Masked, Reply, Round, Seed, Unmask, Update

TRANSLATING_EVERY = 3  # the translator triples a round's cost, and needs fewer steps than the segmenter
_MIN_REST, _LONGEST_RETRY, _NEXT_OPENER = 60, 300, 3  # seconds


class Rounds:
    """An attempt that loses a site is made again. That is free, for a site takes each round's step only once."""

    def __init__(self, run: LiveRun, recruiter: Recruiter, aggregator: Aggregator) -> None:
        self._run, self._recruiter, self._aggregator = run, recruiter, aggregator
        self._resting: dict[str, float] = {}  # sites that refused or were silent, and until when
        self._began = 0.0

    def sum_of(self, number: int) -> tuple[Tensor, list[str]]:
        """The sum of the sites' contributions, and whose they are."""
        state, self._began = self._run.state, time.monotonic()
        if state.masked:
            # Once a box may have been opened, only that attempt may finish: two sums could be subtracted.
            sealed = self._run.folder.read_sealed(number) or self._seal(number)
            total = masking.unmask(np.frombuffer(sealed.total, masking.WORD), self._seed(number, sealed))
            return torch.from_numpy(total), list(sealed.peers)
        while len(updates := self._attempt(number, self._muster(number))) < state.quorum:
            pass
        counts = self._run.state.noised_patients
        terms = (
            self._aggregator.contribution(site, weights.decode(update.weights), counts[site])
            for site, update in updates.items()
        )
        return sum(terms, torch.zeros_like(self._aggregator.weights)), list(updates)

    def _muster(self, number: int) -> set[str]:
        """The sites to ask. It waits until they are a quorum."""
        run, short, retry_at = self._run, False, 0.0
        while True:
            self._recruiter.admit_latecomers(short_of_quorum=short)
            self._aggregator.follow(run.state)
            online, now = run.sites.online().keys() & run.state.cohort.keys(), time.monotonic()
            ready = {site for site in online if self._resting.get(site, 0) <= now}
            settled = online == run.state.cohort.keys() or run.age > live.GRACE_SECONDS
            if settled and len(ready) >= run.state.quorum:
                return ready
            if short := settled:
                self._say_waiting(number, run.state.cohort.keys() - ready, online)
                retry_at = retry_at or now + _retry_seconds(now - self._began)
                if now > retry_at:
                    self._resting.clear()
            run.tick()

    def _attempt(self, number: int, chosen: set[str]) -> dict[str, Update | Masked]:
        """Ends when nobody who is online is still at work."""
        run, aggregator, began = self._run, self._aggregator, time.monotonic()
        instruction = Round(
            plan=run.state.plan,
            number=number,
            sites=aggregator.sites,
            structures=aggregator.structures,
            translating=run.state.translator and number % TRANSLATING_EVERY == 1,
            weights=weights.encode(aggregator.weights),
            peers={site: run.state.mask_keys[site] for site in sorted(chosen) if run.state.masked},
        )
        faults: dict[str, str] = {}
        with closing(Exchange(run.sites, lambda site: instruction.with_history(run.history(site)))) as exchange:
            while True:
                run.tick()
                at_work = exchange.advance(chosen)
                for site in exchange.replies.keys() - faults.keys():
                    faults[site] = self._fault(site, exchange.replies[site], instruction)
                good = {site for site, fault in faults.items() if not fault}
                if not at_work or (len(good) >= run.state.quorum and time.monotonic() - began > live.DEADLINE_SECONDS):
                    break
        faults |= dict.fromkeys(at_work, "it did not answer in time")
        now = time.monotonic()
        self._resting |= {site: now + max(_MIN_REST, now - began) for site in faults.keys() - good}
        run.change(excused={site: why for site, why in (run.state.excused | faults).items() if why})
        replies = exchange.replies.items()
        return {site: reply for site, reply in replies if site in good and isinstance(reply, Update | Masked)}

    def _fault(self, site: str, reply: Reply, asked: Round) -> str:
        """What is wrong with a reply, if anything. Even a bad update shows that the site has spent the run's ε."""
        if not isinstance(reply, Update | Masked) or (reply.run, reply.number) != (asked.plan.run, asked.number):
            return reason(reply)
        self._run.change(noised_patients={site: reply.noised_patients} | self._run.state.noised_patients)
        if isinstance(reply, Masked) != bool(asked.peers):
            return "it answered another question"
        if isinstance(reply, Masked):
            boxes = asked.peers.keys() if site == masking.keeper(asked.peers) else set()
            whole = len(reply.weights) == 2 * len(asked.weights) and reply.boxes.keys() == boxes
            return "" if whole else "it sent a masked update of the wrong shape"
        try:
            self._aggregator.check_length(len(weights.decode(reply.weights)))
        except ValueError as error:
            return f"it sent {error}"
        return ""

    def _seal(self, number: int) -> Sealed:
        """Masks cancel only if every site that was asked has answered."""
        while (updates := self._attempt(number, chosen := self._muster(number))).keys() != chosen:
            pass
        peers = {site: self._run.state.mask_keys[site] for site in sorted(chosen)}
        total = sum(np.frombuffer(update.weights, masking.WORD) for update in updates.values())
        kept = updates[masking.keeper(peers)]
        assert isinstance(kept, Masked)
        sealed = Sealed(peers=peers, boxes=kept.boxes, total=np.asarray(total, masking.WORD).tobytes())
        self._run.folder.write_sealed(number, sealed)
        return sealed

    def _seed(self, number: int, sealed: Sealed) -> bytes:
        """Any one peer can open its box. Another is asked every few seconds, until one does."""
        run, began = self._run, time.monotonic()

        def instruction(site: str) -> Unmask:
            return Unmask(plan=run.state.plan, number=number, peers=sealed.peers, box=sealed.boxes[site])

        with closing(Exchange(run.sites, instruction)) as exchange:
            while True:
                online, waited = sorted(run.sites.online().keys() & sealed.peers.keys()), time.monotonic() - began
                exchange.advance(online[: 1 + int(waited / _NEXT_OPENER)])
                for site, reply in list(exchange.replies.items()):
                    if isinstance(reply, Seed) and (reply.run, reply.number) == (run.state.plan.run, number):
                        return reply.seed
                    exchange.ask_again(site, _retry_seconds(waited))
                if waited > live.GRACE_SECONDS:
                    run.change(note=f"Round {number} is waiting for any one of: {', '.join(sealed.peers)}.")
                run.tick()

    def _say_waiting(self, number: int, missing: set[str], online: set[str]) -> None:
        state, members = self._run.state, self._run.sites.roster.read().members
        away = {site: "it is offline" if site in members else "it was revoked" for site in missing}
        why = away | {site: state.excused[site] for site in missing & online & state.excused.keys()}
        self._run.change(note=reasons(f"Round {number} is waiting for a quorum of {state.quorum}.", why))


def _retry_seconds(waited: float) -> float:
    """The longer the wait has been, the less often a site that refused is asked again."""
    return min(_LONGEST_RETRY, max(2, waited / 4))
