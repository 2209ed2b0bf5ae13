"""Fitting TVGTANet's adapters to a few films."""

from dataclasses import dataclass
from functools import partial
from typing import Self

import torch
from torch import Tensor
from torchvision.transforms.functional import affine

from pleura_node.training.example import Example
from pleura_node.tvgtanet import backbones
from pleura_node.tvgtanet.adapter import Adapter, make_adapters
from pleura_node.tvgtanet.losses import VIEWS, Level, level_loss
from pleura_shared.device import best_device
from pleura_shared.model.networks import resize
from pleura_shared.progress import track

STEPS, LEARNING_RATE = 25, 0.01
_LARGEST_SHEAR = 20  # degrees


@dataclass(frozen=True)
class Films:
    images: Tensor  # (films, channels, side, side)
    masks: Tensor  # (films, structures, side, side)
    labelled: Tensor  # (films, structures); all zero for a query

    @classmethod
    def of(cls, examples: list[Example], structures: tuple[str, ...]) -> Self:
        planes = torch.stack([example.planes(structures) for example in examples]).to(best_device())
        labelled = torch.stack([example.labelled(structures) for example in examples]).to(best_device())
        return cls(planes[:, : -len(structures)], planes[:, -len(structures) :], labelled)


def fit_adapters(
    supports: tuple[Films, Tensor], queries: list[tuple[Films, Tensor]], clip_trust: Tensor, anchors: int | None
) -> list[Adapter]:
    """Films come with their pseudo-labels. Each step sees all supports and one query."""
    shears = torch.randint(-_LARGEST_SHEAR, _LARGEST_SHEAR + 1, (VIEWS, 2)).tolist()
    support_levels, *query_levels = (_levels(*films, shears) for films in (supports, *queries))
    adapters = [adapter.to(clip_trust.device) for adapter in make_adapters(len(clip_trust))]
    for depth, adapter in track(enumerate(adapters), "Fitting TVGTANet's adapters", len(adapters)):
        optimizer = torch.optim.SGD(adapter.parameters(), LEARNING_RATE)
        for step in range(STEPS):
            optimizer.zero_grad()
            level_loss(adapter, support_levels[depth], clip_trust, anchors).backward()
            if queries:
                level_loss(adapter, query_levels[step % len(queries)][depth], clip_trust, anchors).backward()
            optimizer.step()
    return adapters


def _levels(films: Films, pseudo_labels: Tensor, shears: list[list[float]]) -> list[Level]:
    def views(maps: Tensor) -> Tensor:
        return torch.cat([affine(maps, 0, [0, 0], 1, shear) for shear in shears])

    def channels_last(maps: Tensor) -> Tensor:
        return maps.permute(0, 2, 3, 1).contiguous()

    images, sheared_masks = backbones.standardise(films.images), views(films.masks)
    levels = []
    for plain, b in zip(backbones.backbone_levels(images), backbones.backbone_levels(views(images)), strict=True):
        shrink = partial(resize, size=plain.shape[-1])
        features = channels_last(plain), channels_last(views(plain)), channels_last(b)
        targets = shrink(pseudo_labels), shrink(films.masks), shrink(sheared_masks)
        levels.append(Level(*features, *targets, films.labelled))
    return levels
