"""A small network that looks at a film first: is it a frontal chest, which way up, and where on the plate?

It is bundled, has seen only phantoms, and serves every model alike.
"""

from importlib.resources import files
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple, Self

import safetensors.torch
import torch
from torch import Tensor, nn
from torch.nn import functional

from pleura_shared.device import seeded
from pleura_shared.files import write_atomically
from pleura_shared.model.networks import conv_block

SCREENING_WEIGHTS = Path(str(files("pleura_shared") / "data" / "screening.safetensors"))
SIDE = 96
_WIDTHS = (24, 32, 48, 64)
_FEATURES = 96


class Screened(NamedTuple):
    """Each has the batch as its first axis."""

    frontal: Tensor  # a logit
    negative: Tensor  # a logit
    turn: Tensor  # eight logits. What brings the film upright: 4 to transpose, then 2 to flip rows, 1 to flip columns
    lungs: Tensor  # their left, top, right and bottom on the film as it is, from 0 to 1


class ScreeningNetwork(nn.Module):
    def __init__(self, seed: int = 0) -> None:
        super().__init__()
        with seeded(seed):
            self.stem = conv_block(1, _WIDTHS[0], stride=4, kernel=8)
            stages = (nn.Sequential(conv_block(a, b, stride=2), conv_block(b, b)) for a, b in pairwise(_WIDTHS))
            self.stages = nn.Sequential(*stages)
            self.head = nn.Sequential(
                nn.Flatten(), nn.Linear(_WIDTHS[-1] * (SIDE // 32) ** 2, _FEATURES), nn.SiLU(), nn.Linear(_FEATURES, 14)
            )
        self.to(memory_format=torch.channels_last)

    def forward(self, images: Tensor) -> Screened:
        """`images` is (batch, 1, SIDE, SIDE)."""
        standard = functional.layer_norm(images, images.shape[1:], eps=1e-6)
        out = self.head(self.stages(self.stem(standard).contiguous(memory_format=torch.channels_last)))
        return Screened(out[:, 0], out[:, 1], out[:, 2:10], 0.5 + 0.25 * out[:, 10:])

    @classmethod
    def bundled(cls) -> Self:
        network = cls()
        network.load_state_dict(safetensors.torch.load_file(SCREENING_WEIGHTS))
        return network.requires_grad_(False)

    def save(self, path: Path, origin: str) -> None:
        tensors = {name: tensor.cpu().contiguous() for name, tensor in self.state_dict().items()}
        write_atomically(path, safetensors.torch.save(tensors, {"origin": origin, "licence": "Apache-2.0"}))
