"""A run while it is being conducted: its state, which is always on disk too, and its sites."""

import time

from pleura_coordinator.state.runs import RunFolder, RunState
from pleura_coordinator.transport.messaging import Sites
from pleura_shared.protocol.messages import REASONS, Charge, Refusal, Reply

GRACE_SECONDS = 20  # for sites beyond the quorum to come online, at the start or after a restart
DEADLINE_SECONDS = 3600  # for a site beyond the quorum that is online but silent


class Ended(Exception):
    """Its arguments are the run's last phase and the reason."""


class LiveRun:
    def __init__(self, folder: RunFolder, earlier: list[RunState], sites: Sites) -> None:
        self.folder, self.sites, self.state, self._earlier = folder, sites, folder.read(), earlier
        self._started = time.monotonic()

    @property
    def age(self) -> float:
        """Seconds since it was started or resumed."""
        return time.monotonic() - self._started

    def change(self, **fields: object) -> None:
        if (changed := self.state.model_copy(update=fields)) != self.state:
            self.folder.write(changed)
            self.state = changed

    def tick(self) -> None:
        """Waits a moment, or until a site has sent something."""
        self.sites.grid.wait(0.1)
        if self.folder.cancel_marker.exists():
            raise Ended("cancelled", "The operator cancelled it.")

    def history(self, site: str) -> tuple[Charge, ...]:
        runs = [run for run in (*self._earlier, self.state) if site in run.noised_patients]
        return tuple(Charge(run=run.plan.run, epsilon=run.epsilon) for run in runs)


def reason(reply: Reply) -> str:
    return REASONS[reply.code] if isinstance(reply, Refusal) else "it answered another question"
