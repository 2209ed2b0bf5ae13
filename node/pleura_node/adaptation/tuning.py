"""Training the compact network further, on a few of a hospital's films."""

import copy
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from pleura_node.training.augmentation import augment
from pleura_node.training.example import Example
from pleura_shared.model.dimensions import SIDE
from pleura_shared.model.losses import supervised_loss
from pleura_shared.model.networks import CoDAFew, resize
from pleura_shared.progress import track

BATCH = 4
_NEW_HEAD_SPEED = 10


@dataclass(frozen=True)
class Course:
    label: str
    steps: int
    learning_rate: float


TUNING, DISTILLING = Course("Tuning the federated network", 120, 2.5e-3), Course("Distilling", 40, 5e-4)


def train(
    network: CoDAFew, examples: list[Example], structures: tuple[str, ...], known: int, course: Course
) -> CoDAFew:
    """A trained copy. The first `known` structures have trained heads; where one has no label, it keeps its answer."""
    tuned, device, steps = copy.deepcopy(network), network.site_style(0).style.device, course.steps
    trained = [weight for part in (tuned.content, tuned.segmenter, tuned.heads[:known]) for weight in part.parameters()]
    new_heads: dict[str, Any] = {
        "params": tuned.heads[known:].parameters(),
        "lr": _NEW_HEAD_SPEED * course.learning_rate,
    }
    optimizer = torch.optim.Adam([{"params": trained}, new_heads], course.learning_rate)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min((step + 1) / 10, 1 - step / steps))
    for _ in track(range(steps), course.label, steps):
        drawn = [examples[index] for index in torch.randint(len(examples), (BATCH,))]
        planes = torch.stack([augment(one.planes(structures), int(torch.randint(2**31, ()))) for one in drawn]).to(
            device
        )
        labelled = torch.stack([one.labelled(structures) for one in drawn]).to(device)
        masks = _with_own_answers(network, planes, labelled)
        labelled[:, :known] = 1
        optimizer.zero_grad()
        supervised_loss(tuned(planes[:, :1]), masks, labelled).backward()
        torch.nn.utils.clip_grad_norm_(tuned.parameters(), 1.0)
        optimizer.step()
        schedule.step()
    return tuned


def blend(original: CoDAFew, tuned: CoDAFew, share: float) -> CoDAFew:
    """The network that lies `share` of the way from the original's weights to the tuned ones."""
    blended = copy.deepcopy(original)
    with torch.no_grad():
        for weight, target in zip(blended.parameters(), tuned.parameters(), strict=True):
            weight.lerp_(target, share)
    return blended


@torch.no_grad()
def _with_own_answers(network: CoDAFew, planes: Tensor, labelled: Tensor) -> Tensor:
    if labelled.all():
        return planes[:, 1:]
    return torch.where(labelled[..., None, None] > 0, planes[:, 1:], resize(network(planes[:, :1]), SIDE).sigmoid())
