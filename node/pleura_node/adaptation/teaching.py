"""The tuned network, fused with TVGTANet, teaches the compact one on the hospital's unlabelled films."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from pleura_node.adaptation.plan import Beginning, Group, share_for
from pleura_node.adaptation.tuning import Stage, blend, train
from pleura_node.segmentation.predictor import Prediction, tidy
from pleura_node.training.example import Example
from pleura_node.training.teacher import SHARPENING, teacher_logits
from pleura_node.tvgtanet.network import Branch
from pleura_shared.device import best_device
from pleura_shared.model.dimensions import SIDE
from pleura_shared.model.networks import CoDAFew, resize
from pleura_shared.progress import track

TEACHING = Stage("Teaching", 1e-3, first_steps=8, steps_a_film=5, max_steps=140, cross_entropy=0)
MAX_UNLABELLED = 64
_DOUBTED = 0.3  # of the films: those where the teacher is least sure of a structure do not teach it
_VOTE, _VOTE_ON_NEW = 0.2, 0.5  # a fresh head knows no more than TVGTANet does
_USELESS_AND_GOOD = (0.4, 0.8)  # TVGTANet's vote rises between these fits


def vote(fit: float, beginning: Beginning) -> float:
    """TVGTANet's share of the fused logits, from its fit to its supports."""
    return float(np.interp(fit, _USELESS_AND_GOOD, (0, _VOTE if beginning.head else _VOTE_ON_NEW)))


@dataclass(frozen=True)
class Teacher:
    tuned: CoDAFew
    group: Group
    branch: Branch
    votes: dict[str, float]

    def __call__(self, image: Tensor) -> dict[str, Prediction]:
        heads = list(self.group.heads.values())
        own = resize(teacher_logits(lambda views: self.tuned(views, heads), image, best_device())[None], SIDE)[0]
        other = dict(zip(self.branch.structures, self.branch(image[None].to(best_device())).cpu(), strict=True))
        found = {}
        for name, logits in zip(self.group.heads, own, strict=True):
            fused = logits.lerp(SHARPENING * other[name], self.votes[name]).numpy()
            found[name] = Prediction(fused, tidy(name, fused))
        return found


def teach(teacher: Teacher, labelled: list[Example], unlabelled: list[Example]) -> CoDAFew:
    """With no unlabelled film, the teacher's masks of the labelled ones serve."""
    films = unlabelled or labelled[:MAX_UNLABELLED]
    student = train(teacher.tuned, teacher.group.heads, TEACHING, [(_lessons(teacher, films), 5), (labelled, 1)])
    return blend(teacher.tuned, student, share_for(len(films)))


def _lessons(teacher: Teacher, films: list[Example]) -> list[Example]:
    """The teacher's surer masks, less stray parts and holes, so that the student also learns not to make those."""
    lessons, confidences = [], []
    for film in track(films, "Fusing", len(films)):
        found = teacher(film.image)
        lessons.append(Example(film.image, {name: torch.tensor(one.tidied).sigmoid() for name, one in found.items()}))
        confidences.append([one.confidence for one in found.values()])
    for name, own in zip(teacher.group.heads, np.transpose(confidences), strict=True):
        for index in own.argsort()[: int(_DOUBTED * len(films))]:
            del lessons[index].masks[name]
    return lessons
