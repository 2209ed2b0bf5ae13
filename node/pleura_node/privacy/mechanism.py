"""How patients affect what leaves a site: noised counts and steps of DP-SGD. `gains.py` has the only other way."""

import logging
import secrets
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain, islice

import torch
from torch import Tensor, nn

from pleura_node.parallel import in_parallel
from pleura_node.privacy import randomness
from pleura_node.training.example import Example
from pleura_node.training.groups import Group
from pleura_node.training.objective import Objective
from pleura_shared.imports import root_logger_kept
from pleura_shared.model.dimensions import SIDE
from pleura_shared.model.weights import assign, flatten
from pleura_shared.protocol.messages import MAX_PATIENTS, Plan

with root_logger_kept():
    from opacus.optimizers import DPOptimizer

CLIPPING_BOUND = 1.0
GRID_STEPS = 65536  # to one standard deviation of the noise
MIN_PATIENTS = 10  # a noised count is raised to this, so that it can be divided by
BATCH = 8  # films that go through the network together
Patient = Sequence[Callable[[], Example]]  # a way to load each of their films
log = logging.getLogger(__name__)


def census(patients: int, plan: Plan) -> int:
    return min(max(MIN_PATIENTS, patients + randomness.two_sided_geometric(plan.census_epsilon)), MAX_PATIENTS)


def noised_count(patients: int, plan: Plan) -> int:
    return max(MIN_PATIENTS, round(patients + plan.count_noise * float(randomness.normal(1))))


def private_step(objective: Objective, patients: Sequence[Patient], plan: Plan, noised_patients: int) -> None:
    """Sample, clip, add noise, and move the network's weights."""
    drawn = randomness.poisson_sample(len(patients), plan.sample_rate)
    optimizer = PatientOptimizer(objective, plan.noise_multiplier, plan.sample_rate * noised_patients)
    optimizer.step_on(clipped_gradients(objective, (patients[index] for index in drawn)))


def noised_sum(total: Tensor, deviation: float) -> Tensor:
    """Gaussian noise is added in float64, and the result is rounded to a grid that no patient can shift.

    Near zero, float32 is finer than the values that the noise can take. Without the grid, some outputs could come only
    with a patient, or only without (Mironov, CCS 2012).
    """
    if deviation == 0:
        return total
    noised = total.double() + deviation * randomness.normal(len(total)).to(total.device)
    spacing = deviation / GRID_STEPS
    return (spacing * (noised / spacing).round()).float()


def clipped_gradients(objective: Objective, patients: Iterable[Patient]) -> Iterator[list[Tensor]]:
    remaining = iter(patients)
    batches = iter(lambda: [secrets.choice(patient) for patient in islice(remaining, BATCH)], [])
    return chain.from_iterable(in_parallel(partial(_batch_gradients, objective), batches))


def _batch_gradients(objective: Objective, films: Sequence[Callable[[], Example]]) -> list[list[Tensor]]:
    """Each is of another patient. A gradient is zero if anything goes wrong with that film.

    A fault must not reach the coordinator, for it would show that this patient is here and was drawn. A batch is always
    filled to one size, since even rounding must not depend on who else was drawn.
    """
    torch.set_flush_denormal(True)  # or chosen weights could make one patient slow, which the coordinator would see
    try:
        examples = [load() for load in films]
        examples += [Example(torch.full((1, SIDE, SIDE), 0.5), {})] * (BATCH - len(films))
        found = objective.gradients(examples, [secrets.randbits(32) for _ in examples])
        return [clipped(gradient, objective.groups) for gradient in found[: len(films)]]
    except Exception:
        if len(films) > 1:
            return [gradient for film in films for gradient in _batch_gradients(objective, [film])]
        log.exception("A film was left out of this step.")
        return [[torch.zeros_like(flatten(group.parameters)) for group in objective.groups]]


def clipped(gradient: list[Tensor], groups: Sequence[Group]) -> list[Tensor]:
    norms = torch.stack([part.norm() for part in gradient])
    if not norms.isfinite().all():
        return [torch.zeros_like(part) for part in gradient]
    return [
        part * (CLIPPING_BOUND * group.share**0.5 / norm.clamp(min=group.threshold))
        for part, norm, group in zip(gradient, norms, groups, strict=True)
    ]


class PatientOptimizer(DPOptimizer):
    """Opacus's optimiser over one flat vector a group. It enforces the whole bound, whatever the groups did."""

    def __init__(self, objective: Objective, noise_multiplier: float, expected_patients: float) -> None:
        self.groups = objective.groups
        vectors = [
            {"params": [nn.Parameter(flatten(group.parameters))], "lr": group.rate / group.share**0.5}
            for group in self.groups
        ]
        super().__init__(
            torch.optim.SGD(vectors),
            noise_multiplier=noise_multiplier,
            max_grad_norm=CLIPPING_BOUND,
            expected_batch_size=expected_patients,
        )

    def step_on(self, gradients: Iterable[list[Tensor]]) -> None:
        """Patients are added one at a time, so memory does not grow with the batch."""
        for gradient in gradients:
            self._set_rows([part[None] for part in gradient])
            self.clip_and_accumulate()
        self._set_rows([vector.new_zeros(0, len(vector)) for vector in self.params])  # an empty batch is noised too
        self.step()
        for group, vector in zip(self.groups, self.params, strict=True):
            assign(group.parameters, vector)

    def add_noise(self) -> None:
        for vector in self.params:
            vector.grad = noised_sum(vector.summed_grad, self.noise_multiplier * self.max_grad_norm)

    def _set_rows(self, rows: list[Tensor]) -> None:
        for vector, row in zip(self.params, rows, strict=True):
            vector.grad_sample = row
