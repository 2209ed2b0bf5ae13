"""Training the compact network further, on a few of a hospital's films."""

import copy
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import torch

from pleura_node.training.augmentation import augment
from pleura_node.training.example import Example
from pleura_shared.model.dimensions import SIDE
from pleura_shared.model.losses import supervised_loss
from pleura_shared.model.networks import CoDAFew, resize
from pleura_shared.progress import track

BATCH = 4
_NEW_HEAD_SPEED = 10
_WARM_UP = 10  # steps


@dataclass(frozen=True)
class Stage:
    label: str
    steps: int
    learning_rate: float


TUNING, DISTILLING = Stage("Tuning the federated network", 120, 2.5e-3), Stage("Distilling", 40, 5e-4)


def train(
    network: CoDAFew, examples: list[Example], heads: dict[str, int], new: Collection[str], stage: Stage
) -> CoDAFew:
    """A trained copy. `heads` says which head draws each structure that is trained.

    A `new` structure's head is untrained. Any other keeps its own answer on a film that has no label for it.
    """
    tuned, device, steps = copy.deepcopy(network), network.site_style(0).style.device, stage.steps
    structures, indices = tuple(heads), list(heads.values())
    known = torch.tensor([name not in new for name in structures], device=device)
    trained = [tuned.content, tuned.segmenter, *(tuned.heads[i] for name, i in heads.items() if name not in new)]
    groups: list[dict[str, Any]] = [
        {"params": [weight for part in trained for weight in part.parameters()]},
        {
            "params": [weight for name in new for weight in tuned.heads[heads[name]].parameters()],
            "lr": _NEW_HEAD_SPEED * stage.learning_rate,
        },
    ]
    optimizer = torch.optim.Adam(groups, stage.learning_rate)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min((step + 1) / _WARM_UP, 1 - step / steps))
    for _ in track(range(steps), stage.label, steps):
        drawn = [examples[index] for index in torch.randint(len(examples), (BATCH,))]
        varied = [augment(one.planes(structures), int(torch.randint(2**31, ()))) for one in drawn]
        films, masks = torch.stack(varied).to(device).split([1, len(structures)], 1)
        labelled = torch.stack([one.labelled(structures) for one in drawn]).to(device) > 0
        if not labelled.all():
            with torch.no_grad():
                masks = masks.where(labelled[..., None, None], resize(network(films, indices), SIDE).sigmoid())
        optimizer.zero_grad()
        supervised_loss(tuned(films, indices), masks, (labelled | known).float()).backward()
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
