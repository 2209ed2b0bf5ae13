"""Fitting TVGTANet's adapters to a few films."""

from dataclasses import dataclass
from functools import partial
from typing import Self

import torch
from torch import Tensor
from torchvision.transforms.functional import affine

from pleura_node.training.example import Example
from pleura_node.tvgtanet.adapter import Adapter
from pleura_node.tvgtanet.backbones import Backbone
from pleura_node.tvgtanet.losses import VIEWS, Level, level_loss
from pleura_node.tvgtanet.presets import Preset
from pleura_shared.device import best_device
from pleura_shared.model.networks import resize
from pleura_shared.progress import track

STEPS = 25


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
    backbone: Backbone,
    supports: tuple[Films, Tensor],
    queries: list[tuple[Films, Tensor]],
    clip_trust: Tensor,
    preset: Preset,
) -> list[Adapter]:
    """Films come with their pseudo-labels. Each step sees all supports and one query."""
    shears = torch.randint(-preset.shear, preset.shear + 1, (VIEWS, 2)).tolist()
    support_levels, *query_levels = (_levels(backbone, *films, shears) for films in (supports, *queries))
    adapters = [Adapter(one.plain.shape[-1], len(clip_trust), preset.width).to(best_device()) for one in support_levels]
    for depth, adapter in track(enumerate(adapters), "Fitting TVGTANet's adapters", len(adapters)):
        optimizer = preset.optimiser(adapter.parameters())
        for step in range(STEPS):
            optimizer.zero_grad()
            level_loss(adapter, support_levels[depth], clip_trust, preset.anchors).backward()
            if queries:
                level_loss(adapter, query_levels[step % len(queries)][depth], clip_trust, preset.anchors).backward()
            optimizer.step()
    return adapters


def _levels(backbone: Backbone, films: Films, pseudo_labels: Tensor, shears: list[list[float]]) -> list[Level]:
    def views(maps: Tensor) -> Tensor:
        return torch.cat([affine(maps, 0, [0, 0], 1, shear) for shear in shears])

    def channels_last(maps: Tensor) -> Tensor:
        return maps.permute(0, 2, 3, 1).contiguous()

    images, sheared_masks = backbone.standardise(films.images), views(films.masks)
    levels = []
    for plain, b in zip(backbone.levels(images), backbone.levels(views(images)), strict=True):
        shrink = partial(resize, size=plain.shape[-1])
        features = channels_last(plain), channels_last(views(plain)), channels_last(b)
        targets = shrink(pseudo_labels), shrink(films.masks), shrink(sheared_masks)
        levels.append(Level(*features, *targets, films.labelled))
    return levels
