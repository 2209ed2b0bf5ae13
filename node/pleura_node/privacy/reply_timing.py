"""When a reply may leave. The time that a step takes would show how many patients were drawn."""

import logging
import math
import time
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial

from pleura_node.parallel import WORKERS
from pleura_node.privacy.gains import Scorer
from pleura_node.privacy.mechanism import BATCH, Patient, clipped_gradients
from pleura_node.training.example import Example
from pleura_node.training.objective import Objective
from pleura_shared.protocol.messages import Plan

Work = Callable[[Iterable[Patient]], Iterator[object]]
_DEVIATIONS = 4  # of the number drawn, given the noised count
_AT_ONCE = BATCH * WORKERS  # patients; fewer take as long
_SHARE_TIMED = 0.06  # phantoms, for each patient that the slot allows for
_HEADROOM = 1.2
_FIXED_SECONDS = 0.2  # for drawing the noise
RESTART_SECONDS = 4.0
log = logging.getLogger(__name__)


def most_drawn(plan: Plan, noised_patients: int, rate: float) -> float:
    """It is a function of public figures."""
    most_patients = noised_patients + _DEVIATIONS * plan.count_noise
    variance = most_patients * rate * (1 - rate) + (rate * plan.count_noise) ** 2  # the draw's, and the count's
    return rate * noised_patients + _DEVIATIONS * math.sqrt(variance)


def slot_seconds(patients: float, seconds_per_patient: float) -> float:
    return _FIXED_SECONDS + _HEADROOM * seconds_per_patient * _rounded_up(patients)


def _rounded_up(patients: float) -> int:
    return _AT_ONCE * math.ceil(patients / _AT_ONCE)


@contextmanager
def restart_slot() -> Iterator[None]:
    """The coordinator sees how long a node is away, and reading the films takes longer with each one."""
    start = time.monotonic()
    yield
    _wait_out(start, RESTART_SECONDS)


class Schedule:
    """Each of its blocks ends when its slot does."""

    def __init__(self) -> None:
        phantom = Example.phantom(0)
        self._phantom: Patient = [lambda: phantom]
        self._recent: dict[Hashable, deque[float]] = defaultdict(lambda: deque(maxlen=2))

    def step_slot(self, objective: Objective, plan: Plan, noised_patients: int) -> AbstractContextManager[None]:
        patients = most_drawn(plan, noised_patients, plan.sample_rate)
        return self._slot(partial(clipped_gradients, objective), (objective.translating, objective.kernels), patients)

    def scoring_slot(self, scorer: Scorer, plan: Plan, noised_patients: int) -> AbstractContextManager[None]:
        """Its phantom has a label for each structure, as the slowest film would."""
        phantom = self._phantom[0]()
        labelled = Example(phantom.image, dict.fromkeys(scorer.bounds, phantom.masks["lungs"]))

        def work(patients: Iterable[Patient]) -> Iterator[object]:
            return scorer.of_patients([lambda: labelled] for _ in patients)

        return self._slot(work, plan.run, most_drawn(plan, noised_patients, 1))

    @contextmanager
    def _slot(self, work: Work, kind: Hashable, patients: float) -> Iterator[None]:
        seconds = slot_seconds(patients, self._seconds_per_patient(work, kind, _rounded_up(_SHARE_TIMED * patients)))
        start = time.monotonic()
        try:
            yield
        except Exception:  # but an interrupt sends nothing, so it need not wait
            _wait_out(start, seconds)
            raise
        if _wait_out(start, seconds) > seconds:
            log.warning("A step overran its %.1f s slot, so it waited for a doubled one. Is the machine busy?", seconds)

    def _seconds_per_patient(self, work: Work, kind: Hashable, phantoms: int) -> float:
        """Timed on phantoms before each step, to follow the machine's load. The slower of the last two counts."""
        recent = self._recent[kind]
        if not recent:
            deque(work([self._phantom] * _AT_ONCE), maxlen=0)  # each worker's first pass is slow
        start = time.monotonic()
        deque(work([self._phantom] * phantoms), maxlen=0)
        recent.append((time.monotonic() - start) / phantoms)
        return max(recent)


def _wait_out(start: float, seconds: float) -> float:
    """Work that overruns waits for twice the slot, or four times, and so on. Returns the length that was waited out."""
    while time.monotonic() - start > seconds:
        seconds *= 2
    time.sleep(max(0, start + seconds - time.monotonic()))
    return seconds
