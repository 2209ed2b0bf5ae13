"""How much a run gained at a site. The exact figure stays there, and noised sums leave."""

import logging
import math
import secrets
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor

from pleura_node.metrics import jaccard
from pleura_node.parallel import in_parallel
from pleura_node.privacy.mechanism import Patient, noised_sum
from pleura_node.segmentation.predictor import tidy
from pleura_node.training.example import Example
from pleura_node.training.teacher import Teacher
from pleura_shared.model.dimensions import SIDE
from pleura_shared.model.networks import CoDAFew, resize
from pleura_shared.protocol.messages import GAINS_SCALE, LABELLED_SCALE, STEPS, Sums

log = logging.getLogger(__name__)


class Scorer:
    """Compares candidates with the teacher, on those of `structures` that have a bound."""

    def __init__(
        self, teacher: Teacher, candidates: Sequence[CoDAFew], structures: Sequence[str], bounds: dict[str, float]
    ) -> None:
        self._teacher, self._candidates, self.bounds = teacher, candidates, bounds
        self._heads = [structures.index(name) for name in bounds]

    @torch.no_grad()
    def scores(self, example: Example) -> Tensor:
        """A row for each structure: 1 and then each candidate's gain in Jaccard points; or zeros, with no label."""
        image = example.image[None].to(self._teacher.device)
        known = [name for name in self.bounds if name in self._teacher.structures]
        before = dict(zip(known, self._teacher.one_look(image, known)[0], strict=True)) if known else {}
        after = torch.cat([candidate(image, self._heads) for candidate in self._candidates], 0)
        rows = torch.zeros(len(self.bounds), 1 + len(STEPS))
        for row, name, candidates in zip(rows, self.bounds, after.unbind(1), strict=True):
            if name in example.masks:
                truth = example.masks[name] > 0.5
                start = _points(name, before[name], truth) if name in before else 0.0
                row[:] = torch.tensor([1.0, *(_points(name, logits, truth) - start for logits in candidates)])
        return rows

    def of_patients(self, patients: Iterable[Patient]) -> Iterator[Tensor]:
        return in_parallel(self._of_patient, patients)

    def _of_patient(self, patient: Patient) -> Tensor:
        """On one of their films. As with a gradient, a fault gives zeros, and never reaches the coordinator."""
        torch.set_flush_denormal(True)
        try:
            if (rows := self.scores(secrets.choice(patient)())).isfinite().all():
                return rows
        except Exception:
            log.exception("A film was left out of the gains.")
        return torch.zeros(len(self.bounds), 1 + len(STEPS))


def private_gains(
    scorer: Scorer, patients: Iterable[Patient], noise: float
) -> tuple[dict[str, Sums], dict[str, tuple[float, ...]]]:
    """The noised sums, and the exact mean gains, which must not leave.

    Each patient adds a vector of norm 1 at most, of which each structure has an equal part.
    """
    bounds = torch.tensor(list(scorer.bounds.values()), dtype=torch.float64)[:, None]
    scale = torch.cat([torch.full_like(bounds, LABELLED_SCALE), (GAINS_SCALE / bounds).expand(-1, len(STEPS))], 1)
    scale /= math.sqrt(len(bounds))
    exact, clipped = torch.zeros_like(scale), torch.zeros_like(scale)
    for rows in scorer.of_patients(patients):
        exact += rows
        labelled, gains = rows[:, :1].clamp(0, 1), rows[:, 1:]
        clipped += torch.cat([labelled, gains * bounds / gains.norm(dim=1, keepdim=True).maximum(bounds)], 1)
    noised = noised_sum((clipped * scale).flatten(), noise).view_as(scale) / scale

    sums, means = {}, {}
    for name, (count, *gains_sent), (labelled_patients, *totals) in zip(
        scorer.bounds, noised.tolist(), exact.tolist(), strict=True
    ):
        sums[name] = Sums(labelled=count, gains=tuple(gains_sent))
        if labelled_patients:
            means[name] = tuple(total / labelled_patients for total in totals)
    return sums, means


def _points(name: str, logits: Tensor, truth: Tensor) -> float:
    found = tidy(name, resize(logits[None, None], SIDE)[0, 0].cpu().numpy())
    return 100 * jaccard(found, truth.numpy())
