"""The task-specific attention adapter: the only part of TVGTANet that is trained."""

import torch
from torch import Tensor, nn

from pleura_node.tvgtanet.backbones import CHANNELS

WIDTH = 64
_GROUP = 512


class Adapter(nn.Module):
    """One level's. Features here are channels-last: (batch, rows, columns, channels)."""

    def __init__(self, channels: int, structures: int) -> None:
        super().__init__()
        self.gate = nn.Sequential(
            nn.Linear(_GROUP, 16, bias=False), nn.ReLU(), nn.Linear(16, _GROUP, bias=False), nn.Sigmoid()
        )
        self.narrow = nn.Linear(channels, WIDTH, bias=False)
        self.norm = nn.BatchNorm1d(WIDTH, track_running_stats=False)  # batch statistics at prediction too
        self.mix = nn.Linear(WIDTH, WIDTH)
        self.classifier = nn.Linear(WIDTH, 2 * structures)

    def forward(self, features: Tensor) -> Tensor:
        pixels = features.flatten(1, 2)
        gates = self.gate(pixels.mean(1).unflatten(1, (-1, _GROUP))).flatten(1)
        # Gating the weights equals gating the channels, and spares a gradient as large as the features.
        narrowed = torch.bmm(pixels, gates[:, :, None] * self.narrow.weight.T)
        return self.mix(self.norm(narrowed.flatten(0, 1)).relu()).view(*features.shape[:3], WIDTH)

    def classify(self, adapted: Tensor) -> Tensor:
        """(batch, structures, rows, columns): the log-odds of a two-class softmax."""
        background, foreground = self.classifier(adapted).movedim(-1, 1).chunk(2, 1)
        return foreground - background


def make_adapters(structures: int) -> list[Adapter]:
    return [Adapter(channels, structures) for channels in CHANNELS]
