"""What the plain and the secure sum share: choosing a round's sites, and getting a step from each."""

import time
from collections.abc import Callable
from contextlib import closing
from functools import partial
from typing import TypeVar

from pleura_coordinator.state.runs import reasons
from pleura_coordinator.training.active_run import DEADLINE_SECONDS, WRONG_QUESTION, ActiveRun, reason, retry_seconds
from pleura_coordinator.training.aggregation import Aggregator, trains_kernels
from pleura_coordinator.training.site_selection import SiteSelection
from pleura_coordinator.transport.messaging import Exchange
from pleura_shared.model import weights
from pleura_shared.protocol.messages import PaddedUpdate, Peers, Reply, Round, Step, Update

TRANSLATING_EVERY = 3  # the translator triples a round's cost, and needs fewer steps than the segmenter
_MIN_REST_SECONDS = 60  # for which a site that refused is not asked, unless the quorum needs it
Wanted = TypeVar("Wanted", Update, PaddedUpdate)


class Rounds:
    """An attempt that loses its quorum is made again. That is free, for a site takes each round's step only once."""

    def __init__(self, run: ActiveRun, selection: SiteSelection, aggregator: Aggregator) -> None:
        self._run, self._selection, self._aggregator = run, selection, aggregator
        self._resting: dict[str, float] = {}  # sites that refused or were silent, and until when

    def select_sites(self, number: int, round_began: float) -> set[str]:
        """The sites to ask. It waits until they are a quorum."""
        run = self._run
        retry_at: float | None = None  # set once the quorum is found short
        while True:
            self._selection.admit_latecomers(short_of_quorum=retry_at is not None)
            self._aggregator.follow(run.state)
            participants, now = set(run.state.participants), time.monotonic()
            online = participants & run.sites.online().keys()
            ready = {site for site in online if self._resting.get(site, 0) <= now}
            if online == participants or run.is_past_grace:
                if len(ready) >= run.state.quorum:
                    return ready
                self._say_waiting(number, participants - ready, online)
                if retry_at is None:
                    retry_at = now + retry_seconds(now - round_began)
                elif now > retry_at:
                    self._resting.clear()
            run.tick()

    def instruction(self, number: int, peers: Peers) -> Round:
        return Round(
            plan=self._run.state.plan,
            number=number,
            dimensions=self._aggregator.dimensions,
            sites=self._aggregator.sites,
            structures=self._aggregator.structures,
            translating=self._run.state.translator and number % TRANSLATING_EVERY == 1,
            kernels=trains_kernels(self._run.state.plan, self._run.state.noised_patients.values()),
            weights=weights.encode(self._aggregator.weights),
            peers=peers,
        )

    def attempt(
        self, asked: Round, sites: set[str], kind: type[Wanted], check: Callable[[str, Wanted], None]
    ) -> dict[str, Wanted]:
        """The sound steps, once nobody who is online is still at work. `check` raises ValueError for a bad one."""
        run, began = self._run, time.monotonic()
        steps: dict[str, Wanted] = {}
        faults: dict[str, str] = {}
        with closing(Exchange(run.sites, partial(self._addressed, asked))) as exchange:
            while True:
                run.tick()
                at_work = exchange.advance(sites)
                for site in exchange.replies.keys() - steps.keys() - faults.keys():
                    reply = exchange.replies[site]
                    self._record_spending(site, reply, asked)
                    try:
                        step = _step_in(reply, asked, kind)
                        check(site, step)
                        steps[site] = step
                    except ValueError as fault:
                        faults[site] = str(fault)
                is_overdue = time.monotonic() - began > DEADLINE_SECONDS
                if not at_work or (is_overdue and len(steps) >= run.state.quorum):
                    break
        faults |= dict.fromkeys(at_work, "it did not answer in time")

        now = time.monotonic()
        self._resting |= dict.fromkeys(faults, now + max(_MIN_REST_SECONDS, now - began))
        with run.editing() as state:
            state.faults = {site: why for site, why in state.faults.items() if site not in steps} | faults
        return steps

    def _addressed(self, asked: Round, site: str) -> Round:
        """A site that has not answered yet, or whose last answer was a fault, may lack the teacher."""
        run = self._run
        if site not in run.state.rounds_by_site or site in run.state.faults:
            asked = asked.model_copy(update={"teacher": run.teacher})
        return asked.with_history(run.history(site))

    def _record_spending(self, site: str, reply: Reply, asked: Round) -> None:
        """Even a bad step shows that the site has spent the run's ε."""
        if isinstance(reply, Step) and reply.run == asked.plan.run and site not in self._run.state.noised_patients:
            with self._run.editing() as state:
                state.noised_patients[site] = reply.noised_patients

    def _say_waiting(self, number: int, missing: set[str], online: set[str]) -> None:
        state, members = self._run.state, self._run.sites.roster.read().members
        why = {site: "it is offline" if site in members else "it was revoked" for site in missing}
        why |= {site: state.faults[site] for site in missing & online & state.faults.keys()}
        self._run.stall(reasons(f"Round {number} is waiting for a quorum of {state.quorum}.", why))


def _step_in(reply: Reply, asked: Round, kind: type[Wanted]) -> Wanted:
    if not isinstance(reply, kind):
        raise ValueError(reason(reply))
    if (reply.run, reply.number) != (asked.plan.run, asked.number):
        raise ValueError(WRONG_QUESTION)
    return reply
