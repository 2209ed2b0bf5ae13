"""The task-specific attention adapter: the only part of TVGTANet that is trained."""

import torch
from torch import Tensor, nn

_GROUP = 512  # channels that are gated together


class Adapter(nn.Module):
    """One level's. Features here are channels-last: (batch, rows, columns, channels)."""

    def __init__(self, channels: int, structures: int, width: int) -> None:
        super().__init__()
        self.group, self.width = min(_GROUP, channels), width
        self.gate = nn.Sequential(
            nn.Linear(self.group, 16, bias=False), nn.ReLU(), nn.Linear(16, self.group, bias=False), nn.Sigmoid()
        )
        self.narrow = nn.Linear(channels, width, bias=False)
        self.norm = nn.BatchNorm1d(width, track_running_stats=False)  # batch statistics at prediction too
        self.mix = nn.Linear(width, width)
        self.classifier = nn.Linear(width, 2 * structures)

    def forward(self, features: Tensor) -> Tensor:
        pixels = features.flatten(1, 2)
        gates = self.gate(pixels.mean(1).unflatten(1, (-1, self.group))).flatten(1)
        # Gating the weights equals gating the channels, and spares a gradient as large as the features.
        narrowed = torch.bmm(pixels, gates[:, :, None] * self.narrow.weight.T)
        return self.mix(self.norm(narrowed.flatten(0, 1)).relu()).view(*features.shape[:3], self.width)

    def classify(self, adapted: Tensor) -> Tensor:
        """(batch, structures, rows, columns): the log-odds of a two-class softmax."""
        background, foreground = self.classifier(adapted).movedim(-1, 1).chunk(2, 1)
        return foreground - background
