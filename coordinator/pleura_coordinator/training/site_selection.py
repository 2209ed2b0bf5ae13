"""Offering a run's plan to sites, before it starts and to those that come late."""

from pleura_coordinator.state.runs import reasons
from pleura_coordinator.training import active_run as live
from pleura_coordinator.training.active_run import Ended, LiveRun, reason
from pleura_coordinator.transport.messaging import Exchange
from pleura_shared.locks import is_held
from pleura_shared.protocol.messages import MIN_PEERS, Acceptance, Code, Offer, Refusal

_PAUSED_RETRY_SECONDS = 300


class Recruiter:
    def __init__(self, run: LiveRun) -> None:
        self._run = run
        self._offers = Exchange(run.sites, lambda site: Offer(plan=run.state.plan, history=run.history(site)))

    def close(self) -> None:
        self._offers.close()

    def gather(self) -> None:
        """No site trains until enough have accepted the plan."""
        run, needed = self._run, self._run.state.min_sites
        while True:
            run.tick()
            if not is_held(run.folder.launcher_lock):
                raise Ended("cancelled", "The command that launched it stopped before training began.")
            listing = run.sites.roster.read()
            pending = self._offers.advance(listing.members)
            replies = {site: reply for site, reply in self._offers.replies.items() if site in listing.members}
            willing = {site: reply for site, reply in self._acceptances().items() if site in replies}
            refusals = {site: reason(reply) for site, reply in replies.items() if site not in willing}
            absent = {*listing.members, *listing.invited} - set(replies)
            settled = not absent or run.age > (live.DEADLINE_SECONDS if pending else live.GRACE_SECONDS)
            if len(willing) >= needed and settled:
                note = reasons("Going on without these sites:", refusals) if refusals else ""
                masked = run.state.secure_aggregation and len(willing) >= MIN_PEERS
                self._enlist(willing, phase="training", masked=masked, note=note)
                return
            hopeless = len(willing) + len(absent) < needed or (len(replies) >= needed and settled)
            if refusals and not pending and hopeless:
                heading = f"{len(willing)} of the {needed} sites needed accept the plan. No budget was spent."
                raise Ended("failed", reasons(heading, refusals))
            missing = f" Not heard from: {', '.join(sorted(absent))}." if absent else ""
            run.change(note=f"Waiting for sites: {len(willing)} ready, {needed} needed.{missing}")

    def admit_latecomers(self, *, short_of_quorum: bool) -> None:
        """A site pays the whole ε whenever it starts, so in the run's second half it is taken only if it is needed."""
        state = self._run.state
        if not short_of_quorum and 2 * state.rounds_done > state.plan.rounds:
            return
        outsiders = self._run.sites.roster.read().members.keys() - state.cohort.keys()
        self._offers.advance(outsiders)
        for site in outsiders:
            if self._offers.replies.get(site) == Refusal(code=Code.PAUSED):
                self._offers.ask_again(site, _PAUSED_RETRY_SECONDS)
        if willing := {site: reply for site, reply in self._acceptances().items() if site in outsiders}:
            self._enlist(willing, late=(*state.late, *sorted(willing)))

    def _acceptances(self) -> dict[str, Acceptance]:
        replies, run_id = self._offers.replies.items(), self._run.state.plan.run
        return {site: reply for site, reply in replies if isinstance(reply, Acceptance) and reply.run == run_id}

    def _enlist(self, willing: dict[str, Acceptance], **fields: object) -> None:
        state = self._run.state
        cohort = state.cohort | {site: reply.structures for site, reply in willing.items()}
        mask_keys = state.mask_keys | {site: reply.mask_key for site, reply in willing.items()}
        self._run.change(cohort=cohort, mask_keys=mask_keys, **fields)
