"""Fitting TVGTANet's adapters to a few films."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional
from torchvision.transforms.functional import affine

from pleura_node.adaptation import frozen
from pleura_node.adaptation.adapter import Adapter, make_adapters
from pleura_node.adaptation.alignment import VIEWS, Level, level_loss
from pleura_shared.progress import track

STEPS, LEARNING_RATE = 25, 0.01
_LARGEST_SHEAR = 20  # degrees


@dataclass(frozen=True)
class Films:
    images: Tensor  # (films, 1, 256, 256)
    masks: Tensor  # (films, structures, 256, 256)
    labelled: Tensor  # (films, structures); all zero for a query
    pseudo_labels: Tensor  # like `masks`


def fit_adapters(supports: Films, queries: list[Films], clip_trust: Tensor) -> list[Adapter]:
    """Each step sees all supports and one query. `clip_trust` weighs the pseudo-label loss of each structure."""
    shears = torch.randint(-_LARGEST_SHEAR, _LARGEST_SHEAR + 1, (VIEWS, 2)).tolist()
    support_levels, *query_levels = (_levels(films, shears) for films in (supports, *queries))
    adapters = [adapter.to(clip_trust.device) for adapter in make_adapters(len(clip_trust))]
    for depth, adapter in track(enumerate(adapters), "Fitting TVGTANet's adapters", len(adapters)):
        optimizer = torch.optim.SGD(adapter.parameters(), LEARNING_RATE)
        for step in range(STEPS):
            optimizer.zero_grad()
            level_loss(adapter, support_levels[depth], clip_trust).backward()
            if queries:
                level_loss(adapter, query_levels[step % len(queries)][depth], clip_trust).backward()
            optimizer.step()
    return adapters


def _levels(films: Films, shears: list[list[float]]) -> list[Level]:
    def views(maps: Tensor) -> Tensor:
        return torch.cat([affine(maps, 0, [0, 0], 1, shear) for shear in shears])

    def channels_last(maps: Tensor) -> Tensor:
        return maps.permute(0, 2, 3, 1).contiguous()

    images, sheared_masks = frozen.standardise(films.images), views(films.masks)
    levels = []
    for plain, b in zip(frozen.backbone_levels(images), frozen.backbone_levels(views(images)), strict=True):
        shrink = partial(functional.adaptive_avg_pool2d, output_size=plain.shape[-1])
        features = channels_last(plain), channels_last(views(plain)), channels_last(b)
        targets = shrink(films.pseudo_labels), shrink(films.masks), shrink(sheared_masks)
        levels.append(Level(*features, *targets, films.labelled))
    return levels
