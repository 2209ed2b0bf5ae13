"""A run while `serve` works on it: its state, which is always on disk too, and its sites."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property

from pleura_coordinator.state.runs import Phase, RunFolder, RunState
from pleura_coordinator.training.model_delivery import ModelDelivery
from pleura_coordinator.transport.messaging import Sites
from pleura_shared.protocol.messages import REASONS, Charge, Refusal, Reply

GRACE_SECONDS = 20  # for sites beyond the quorum to come online, at the start or after a restart
DEADLINE_SECONDS = 3600  # for a site beyond the quorum that is online but silent
WRONG_QUESTION = "it answered another question"
_MIN_RETRY_SECONDS, _MAX_RETRY_SECONDS = 2, 300
_TICK_SECONDS = 0.1


class RunEnded(Exception):
    def __init__(self, phase: Phase, note: str) -> None:
        self.phase, self.note = phase, note


class ActiveRun:
    def __init__(self, folder: RunFolder, earlier: list[RunState], sites: Sites, delivery: ModelDelivery) -> None:
        self.folder, self.sites, self.delivery = folder, sites, delivery
        self.state, self._earlier = folder.read(), earlier
        self._started = time.monotonic()

    @property
    def is_past_grace(self) -> bool:
        return time.monotonic() - self._started > GRACE_SECONDS

    @property
    def is_past_deadline(self) -> bool:
        return time.monotonic() - self._started > DEADLINE_SECONDS

    @cached_property
    def teacher(self) -> bytes:
        return self.folder.start_model.read_bytes()

    @contextmanager
    def editing(self) -> Iterator[RunState]:
        """What the block changes is on disk when it ends, or none of it is."""
        draft = self.state.model_copy(deep=True)
        yield draft
        if draft != self.state:
            self.folder.write(draft)
            self.state = draft

    def stall(self, note: str) -> None:
        with self.editing() as state:
            state.stalled = True
            state.note = note

    def tick(self) -> None:
        """Waits a moment, or until a site has sent something. Earlier runs' models go out meanwhile."""
        self.sites.grid.wait(_TICK_SECONDS)
        self.delivery.advance()
        if self.folder.cancel_marker.exists():
            raise RunEnded("cancelled", "The operator cancelled it.")

    def history(self, site: str) -> tuple[Charge, ...]:
        runs = [run for run in (*self._earlier, self.state) if site in run.noised_patients or site in run.census]
        return tuple(Charge(run=run.plan.run, epsilon=run.spent[site]) for run in runs)

    def known_sizes(self) -> dict[str, int]:
        """Each site's latest noised count, which is free to use again."""
        sizes: dict[str, int] = {}
        for run in (*self._earlier, self.state):
            sizes |= run.census | run.noised_patients
        return sizes


def retry_seconds(waited: float) -> float:
    """The longer the wait has been, the less often a site that refused is asked again."""
    return min(_MAX_RETRY_SECONDS, max(_MIN_RETRY_SECONDS, waited / 4))


def reason(reply: Reply) -> str:
    return REASONS[reply.code] if isinstance(reply, Refusal) else WRONG_QUESTION
