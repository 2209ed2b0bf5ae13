"""A model as one plain module, for the predictor, for ONNX and for a user's own pipeline."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from pleura_shared.model.dimensions import SIDE
from pleura_shared.model.file import Model
from pleura_shared.model.networks import resize


class SegmentationModule(nn.Module):
    """(batch, 1, 256, 256) films from 0 to 1, upright and bone bright, to (batch, structures, 256, 256) logits."""

    def __init__(self, model: Model, structures: tuple[str, ...]) -> None:
        super().__init__()
        self.structures, self._card = structures, model.card
        self.networks = nn.ModuleList([model.network, *model.originals])

    def forward(self, images: Tensor) -> Tensor:
        return self.logits(images, self.structures)

    def logits(self, images: Tensor, names: Sequence[str]) -> Tensor:
        return resize(self.coarse_logits(images, names), SIDE)

    def coarse_logits(self, images: Tensor, names: Sequence[str]) -> Tensor:
        """At the networks' own size. Each network that is needed runs once, with only the heads that are wanted."""
        drawn_by = defaultdict(list)
        for name in names:
            drawn_by[self._card.network_of(name)].append(name)
        planes: dict[str, Tensor] = {}
        for index, own in drawn_by.items():
            logits = self.networks[index](images, [self._card.structures.index(name) for name in own])
            planes |= dict(zip(own, logits.unbind(1), strict=True))
        return torch.stack([planes[name] for name in names], 1)
