"""When a reply may leave. The time that a step takes would show how many patients were drawn."""

import logging
import math
import time
from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import contextmanager

from pleura_node.parallel import WORKERS
from pleura_node.privacy.mechanism import clipped_gradients
from pleura_node.training.example import Example
from pleura_node.training.objective import Objective
from pleura_shared.protocol.messages import Plan

_DEVIATIONS = 4  # of the count's noise, and again of the sample's size
_HEADROOM = 1.2
_FIXED_SECONDS = 0.2  # for drawing the noise
RESTART_SECONDS = 4.0
log = logging.getLogger(__name__)


def slot_seconds(plan: Plan, noised_patients: int, seconds_per_patient: float) -> float:
    """Long enough for a step. It is a function of public figures, and of the machine."""
    expected = plan.sample_rate * (noised_patients + _DEVIATIONS * plan.count_noise)
    max_drawn = expected + _DEVIATIONS * math.sqrt(expected * (1 - plan.sample_rate))
    return _FIXED_SECONDS + _HEADROOM * seconds_per_patient * max_drawn


@contextmanager
def restart_slot() -> Iterator[None]:
    """The coordinator sees how long a node is away, and reading the films takes longer with each one."""
    start = time.monotonic()
    yield
    _wait_out(start, RESTART_SECONDS)


class Schedule:
    def __init__(self) -> None:
        phantom = Example.phantom(0)
        self._phantoms = [[lambda: phantom]] * 3 * WORKERS
        self._recent: dict[bool, deque[float]] = defaultdict(lambda: deque(maxlen=2))

    @contextmanager
    def slot(self, objective: Objective, plan: Plan, noised_patients: int) -> Iterator[None]:
        """Ends when the slot does."""
        seconds = slot_seconds(plan, noised_patients, self._seconds_per_patient(objective))
        start = time.monotonic()
        try:
            yield
        except Exception:  # but an interrupt sends nothing, so it need not wait
            _wait_out(start, seconds)
            raise
        if _wait_out(start, seconds) > seconds:
            log.warning("A step overran its %.1f s slot, so it waited for a doubled one. Is the machine busy?", seconds)

    def _seconds_per_patient(self, objective: Objective) -> float:
        """Timed on phantoms before each step, to follow the machine's load. The slower of the last two counts."""
        recent = self._recent[objective.translating]
        if not recent:
            deque(clipped_gradients(objective, self._phantoms[:1]), maxlen=0)  # the first pass prepares kernels
        start = time.monotonic()
        deque(clipped_gradients(objective, self._phantoms), maxlen=0)
        recent.append((time.monotonic() - start) / len(self._phantoms))
        return max(recent)


def _wait_out(start: float, seconds: float) -> float:
    """Work that overruns waits for twice the slot, or four times, and so on. Returns the length that was waited out."""
    while time.monotonic() - start > seconds:
        seconds *= 2
    time.sleep(max(0, start + seconds - time.monotonic()))
    return seconds
