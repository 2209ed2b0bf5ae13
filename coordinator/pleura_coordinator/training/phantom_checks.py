"""What phantoms show of a trained network beside its start. They are no patients, so it costs no privacy."""

import math
from collections.abc import Sequence
from functools import cache

import numpy as np
import torch
from torch import Tensor

from pleura_shared.model.dimensions import SIDE
from pleura_shared.model.file import Model
from pleura_shared.model.networks import CoDAFew, resize
from pleura_shared.model.segmentation import SegmentationModule
from pleura_shared.phantom import STRUCTURES, Scanner, draw_chest, pose
from pleura_shared.protocol.messages import STEPS

_PHANTOMS, _AT_ONCE = 32, 8
# All in Jaccard points.
_MIN_BOUND, _MAX_BOUND = 4.0, 100 * math.sqrt(len(STEPS))  # the second clips nothing
_BOUND_A_POINT = 1.5  # of change in the masks
_MAX_LOSS = 0.7  # real films lose less: the start was fitted to phantoms, so any change costs most there


def gain_bounds(start: Model, trained: CoDAFew, structures: Sequence[str]) -> dict[str, float]:
    """A mask cannot gain much more than it has changed. A tight bound needs less noise, but hides more."""
    changes = 100 - _jaccard(*_masks(start, trained))
    bounds = (_BOUND_A_POINT * changes).clamp(_MIN_BOUND, _MAX_BOUND)
    known = dict(zip(start.card.structures, bounds.tolist(), strict=True))
    return {name: known.get(name, _MAX_BOUND) for name in structures}


def unharmed(start: Model, trained: CoDAFew) -> list[str]:
    """The structures that `trained` draws about as well as the start does.

    One that an earlier stage learned from real labels is never among them: phantoms could not show that being undone.
    """
    (before, after), truths = _masks(start, trained), _phantoms()[1]
    found = []
    for index, name in enumerate(start.card.structures):
        if name in STRUCTURES and name not in start.card.ever_labelled:
            truth = truths[:, STRUCTURES.index(name)]
            if _jaccard(after[:, index], truth) >= _jaccard(before[:, index], truth) - _MAX_LOSS:
                found.append(name)
    return found


@torch.no_grad()
def _masks(start: Model, trained: CoDAFew) -> tuple[Tensor, Tensor]:
    module, batches = SegmentationModule(start, start.card.structures), _phantoms()[0].split(_AT_ONCE)
    heads = range(len(start.card.structures))
    before = torch.cat([module(films) > 0 for films in batches])
    return before, torch.cat([resize(trained(films, heads), SIDE) > 0 for films in batches])


def _jaccard(first: Tensor, second: Tensor) -> Tensor:
    """The mean over phantoms. Two empty masks agree."""
    differing, either = (first ^ second).sum((-2, -1)), (first | second).sum((-2, -1))
    return 100 - 100 * (differing / either.clamp(min=1)).mean(0)


@cache
def _phantoms() -> tuple[Tensor, Tensor]:
    rng = np.random.default_rng(0)
    chests = [pose(draw_chest(rng), rng) for _ in range(_PHANTOMS)]
    films = np.stack([Scanner.random(rng).expose(chest.attenuation, rng) for chest in chests])
    return torch.from_numpy(films)[:, None], torch.from_numpy(np.stack([chest.masks > 0.5 for chest in chests]))
