"""Offering a run's plan to sites, before it starts and to those that come late."""

import time
from collections.abc import Collection

from pleura_coordinator.state.runs import reasons
from pleura_coordinator.training.active_run import ActiveRun, RunEnded, reason, retry_seconds
from pleura_coordinator.transport.messaging import Exchange
from pleura_shared.locks import is_held
from pleura_shared.protocol.messages import MIN_PEERS, REASONS, Acceptance, Code, Offer, Refusal

_PAUSED_RETRY_SECONDS = 300


class SiteSelection:
    def __init__(self, run: ActiveRun) -> None:
        self._run = run
        self._offers, self._began = Exchange(run.sites, self._offer), time.monotonic()
        self._unapproved: set[str] = set()

    def close(self) -> None:
        self._offers.close()

    def gather(self) -> None:
        """No site trains until enough have accepted the plan."""
        run, needed = self._run, self._run.state.min_sites
        while True:
            run.tick()
            if not is_held(run.folder.launcher_lock):
                raise RunEnded("cancelled", "The command that launched it stopped before training began.")
            listing = run.sites.roster.read()
            deciding = self._advance(listing.members)
            answered = self._offers.replies.keys() & listing.members.keys()
            willing = self._acceptances(answered)
            refusals = {site: reason(self._offers.replies[site]) for site in answered - willing.keys()}
            insisting = {
                site for site in willing if willing[site].needs_secure_aggregation and len(willing) < MIN_PEERS
            }
            refusals |= dict.fromkeys(insisting, REASONS[Code.NEEDS_SECURE_AGGREGATION])
            willing = {site: acceptance for site, acceptance in willing.items() if site not in insisting}
            unanswered = {*listing.members, *listing.invited} - answered

            has_waited_enough = run.is_past_deadline if deciding else run.is_past_grace
            is_settled = not unanswered or has_waited_enough
            if is_settled and len(willing) >= needed:
                self._begin(willing, refusals)
                return
            cannot_be_enough = len(willing) + len(insisting) + len(unanswered) < needed
            too_many_refused = is_settled and len(answered) >= needed
            if refusals and not deciding and (cannot_be_enough or too_many_refused):
                heading = f"The run needs {needed} sites, and {len(willing)} accepted the plan. No budget was spent."
                raise RunEnded("failed", reasons(heading, refusals))
            self._say_waiting(len(willing), deciding, offline=unanswered - deciding)

    def admit_latecomers(self, *, short_of_quorum: bool) -> None:
        """A site pays the whole ε whenever it starts, so in the run's second half it is taken only if it is needed."""
        run = self._run
        is_past_half = 2 * run.state.rounds_done > run.state.plan.rounds
        if is_past_half and not short_of_quorum:
            return
        outsiders = run.sites.roster.read().members.keys() - run.state.participants.keys()
        self._advance(outsiders)
        for site in outsiders:
            if self._offers.replies.get(site) == Refusal(code=Code.PAUSED):
                self._offers.ask_again(site, _PAUSED_RETRY_SECONDS)
        if willing := self._acceptances(outsiders):
            with run.editing() as state:
                state.admit(willing)
                state.late = (*state.late, *sorted(willing))

    def _offer(self, site: str) -> Offer:
        state, listing = self._run.state, self._run.sites.roster.read()
        invited = tuple(sorted({*listing.members, *listing.invited}))
        could_be_secure = state.secure_aggregation and len(invited) >= MIN_PEERS
        secure = could_be_secure if state.phase == "waiting" else state.secure
        return Offer(plan=state.plan, history=self._run.history(site), invited=invited, secure_aggregation=secure)

    def _advance(self, sites: Collection[str]) -> set[str]:
        """The sites that are online and still deciding, as one is until its operator approves."""
        deciding = self._offers.advance(sites)
        for site, reply in list(self._offers.replies.items()):
            if reply == Refusal(code=Code.AWAITING_APPROVAL):
                self._unapproved.add(site)
                self._offers.ask_again(site, retry_seconds(time.monotonic() - self._began))
                deciding.add(site)
        return deciding

    def _acceptances(self, sites: Collection[str]) -> dict[str, Acceptance]:
        return {
            site: reply
            for site, reply in self._offers.replies.items()
            if site in sites and isinstance(reply, Acceptance) and reply.run == self._run.state.plan.run
        }

    def _begin(self, willing: dict[str, Acceptance], refusals: dict[str, str]) -> None:
        with self._run.editing() as state:
            state.admit(willing)
            state.phase = "training"
            state.secure = state.secure_aggregation and len(willing) >= MIN_PEERS
            state.note = reasons("Going on without these sites:", refusals) if refusals else ""

    def _say_waiting(self, ready: int, deciding: set[str], offline: set[str]) -> None:
        sentences = [f"Waiting for sites: {ready} ready, {self._run.state.min_sites} needed."]
        if checking := deciding - self._unapproved:
            sentences.append(f"Checking the plan: {', '.join(sorted(checking))}.")
        if unapproved := deciding & self._unapproved:
            command = f"`pleura node approve {self._run.state.plan.run}`"
            sentences.append(f"Waiting for {command} at: {', '.join(sorted(unapproved))}.")
        if offline:
            sentences.append(f"Not connected: {', '.join(sorted(offline))}.")
        with self._run.editing() as state:
            state.note = " ".join(sentences)
