"""One run, from the offer of its plan to its model. It can be stopped at any instant, and resumed."""

import logging
import time
from contextlib import closing

import torch
from torch import Tensor

from pleura_coordinator.aggregation import Aggregator
from pleura_coordinator.exchange import Exchange, Sites
from pleura_coordinator.runs import Phase, RunFolder, RunState
from pleura_shared import weights
from pleura_shared.locks import is_held
from pleura_shared.model import Model
from pleura_shared.wire import REASONS, Acceptance, Charge, Code, Offer, Refusal, Reply, Round, Update

GRACE_SECONDS = 20  # for sites beyond the quorum to come online, at the start or after a restart
DEADLINE_SECONDS = 3600  # for a site beyond the quorum that is online but silent
TRANSLATING_EVERY = 3  # the translator triples a round's cost, and needs fewer steps than the segmenter
_TICK = 0.1
_PASSING = (Code.PAUSED, Code.FAILED)
log = logging.getLogger(__name__)


class _Ended(Exception):
    """Its arguments are the run's last phase and the reason."""


class Conductor:
    def __init__(self, folder: RunFolder, earlier: list[RunState], sites: Sites) -> None:
        self._folder, self._earlier, self._sites, self._state = folder, earlier, sites, folder.read()
        self._gone: dict[str, str] = {}  # sites that will not answer again, and why
        self._started = time.monotonic()

    def conduct(self) -> None:
        torch.set_num_threads(1)  # averaging is light, and nodes may share this machine
        aggregator = None
        ending: tuple[Phase, str] = ("finished", "")
        try:
            if self._state.phase == "waiting":
                self._recruit()
            aggregator = Aggregator(Model.load(self._folder.start_model), self._state)
            if self._state.rounds_done:
                aggregator.restore(self._folder.checkpoint(self._state.rounds_done))
            for number in range(self._state.rounds_done + 1, self._state.plan.rounds + 1):
                aggregator.merge(self._round(aggregator, number), self._state.noised_patients)
                aggregator.save(self._folder.checkpoint(number))
                self._change(rounds_done=number, note="")
                self._folder.checkpoint(number - 1).unlink(missing_ok=True)
                log.info("Round %d of %d is done.", number, self._state.plan.rounds)
        except _Ended as end:
            ending = end.args
        if aggregator and self._state.rounds_done:  # the budget is spent, so even a cut-short run keeps its model
            aggregator.model(self._state).save(self._folder.result, private=True)
        self._change(phase=ending[0], note=ending[1])

    def _recruit(self) -> None:
        """No site trains until enough have accepted the plan."""
        needed, plan = self._state.min_sites, self._state.plan
        with closing(Exchange(self._sites, lambda site: Offer(plan=plan, history=self._history(site)))) as exchange:
            while True:
                self._tick()
                if not is_held(self._folder.launcher_lock):
                    raise _Ended("cancelled", "The command that launched it stopped before training began.")
                listing = self._sites.roster.read()
                pending = exchange.advance(listing.members)
                replies = {site: reply for site, reply in exchange.replies.items() if site in listing.members}
                cohort = {
                    site: reply.structures
                    for site, reply in replies.items()
                    if isinstance(reply, Acceptance) and reply.run == plan.run
                }
                refusals = {site: _reason(reply) for site, reply in replies.items() if site not in cohort}
                absent = {*listing.members, *listing.invited} - set(replies)
                settled = not absent or self._waited(DEADLINE_SECONDS if pending else GRACE_SECONDS)
                if len(cohort) >= needed and settled:
                    note = _reasons("Going on without these sites:", refusals) if refusals else ""
                    self._change(phase="training", cohort=cohort, note=note)
                    return
                if (
                    refusals
                    and not pending
                    and (len(cohort) + len(absent) < needed or (len(replies) >= needed and settled))
                ):
                    heading = f"{len(cohort)} of the {needed} sites needed accept the plan. No budget was spent."
                    raise _Ended("failed", _reasons(heading, refusals))
                missing = f" Not heard from: {', '.join(sorted(absent))}." if absent else ""
                self._change(note=f"Waiting for sites: {len(cohort)} ready, {needed} needed.{missing}")

    def _round(self, aggregator: Aggregator, number: int) -> dict[str, Tensor]:
        """Ends when a quorum has answered, and nobody who is online is still at work."""
        plan, needed, sent = self._state.plan, self._state.min_sites, weights.encode(aggregator.weights)

        def instruction(site: str) -> Round:
            return Round(
                plan=plan,
                history=self._history(site),
                number=number,
                sites=aggregator.sites,
                structures=aggregator.structures,
                translating=self._state.translator and number % TRANSLATING_EVERY == 1,
                weights=sent,
            )

        updates: dict[str, Tensor] = {}
        excused: dict[str, str] = {}
        began = time.monotonic()
        with closing(Exchange(self._sites, instruction)) as exchange:
            while True:
                self._tick()
                revoked = set(self._state.cohort) - set(self._sites.roster.read().members)
                self._gone |= dict.fromkeys(revoked, "it was revoked")
                live = set(self._state.cohort) - set(self._gone)
                if len(live) < needed:
                    raise _Ended("failed", _reasons(f"Fewer than {needed} sites are left.", self._gone))
                pending = exchange.advance(live)
                for site in live & set(exchange.replies) - set(updates):
                    reply = exchange.replies[site]
                    if isinstance(reply, Refusal) and reply.code in _PASSING:
                        excused[site] = _reason(reply)
                        exchange.ask_again(site, min(60, max(2, (time.monotonic() - began) / 4)))
                    elif (update := self._accept(site, reply, number, len(aggregator.weights))) is not None:
                        updates[site] = update
                missing, at_work = live - set(updates), pending - set(excused)
                overdue = time.monotonic() - began > DEADLINE_SECONDS
                if len(updates) >= needed and (not missing or overdue or (not at_work and self._waited(GRACE_SECONDS))):
                    return updates
                if missing and not at_work and self._waited(GRACE_SECONDS):
                    why = {site: excused.get(site, "it is offline") for site in missing}
                    self._change(note=_reasons(f"Round {number} is waiting for a quorum of {needed}.", why))

    def _accept(self, site: str, reply: Reply, number: int, length: int) -> Tensor | None:
        if not isinstance(reply, Update) or (reply.run, reply.number) != (self._state.plan.run, number):
            self._gone[site] = _reason(reply)
            return None
        self._change(noised_patients=self._state.noised_patients | {site: reply.noised_patients})
        try:
            return weights.decode(reply.weights, length)
        except ValueError as error:
            self._gone[site] = f"it sent {error}"
            return None

    def _history(self, site: str) -> tuple[Charge, ...]:
        runs = [run for run in (*self._earlier, self._state) if site in run.noised_patients]
        return tuple(Charge(run=run.plan.run, epsilon=run.epsilon) for run in runs)

    def _waited(self, seconds: float) -> bool:
        return time.monotonic() - self._started > seconds

    def _tick(self) -> None:
        time.sleep(_TICK)
        if self._folder.cancel_marker.exists():
            raise _Ended("cancelled", "The operator cancelled it.")

    def _change(self, **fields: object) -> None:
        if (changed := self._state.model_copy(update=fields)) != self._state:
            self._folder.write(changed)
            self._state = changed


def _reason(reply: Reply) -> str:
    return REASONS[reply.code] if isinstance(reply, Refusal) else "it answered another question"


def _reasons(heading: str, by_site: dict[str, str]) -> str:
    return "\n  ".join([heading, *(f"{site}: {reason}" for site, reason in sorted(by_site.items()))])
