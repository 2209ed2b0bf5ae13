"""One labelled film as the networks see it."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from pleura_shared.phantom import STRUCTURES, Scanner, draw_chest, pose


@dataclass(frozen=True)
class Example:
    image: Tensor  # (channels, side, side), from 0 to 1
    masks: dict[str, Tensor]  # (side, side), from 0 to 1; a structure that is absent is unlabelled

    @classmethod
    def of(cls, image: np.ndarray, masks: dict[str, np.ndarray]) -> Self:
        """From a film's `small()`, and masks from 0 to 255."""
        shares = {structure: torch.from_numpy(mask) / 255 for structure, mask in masks.items()}
        return cls(torch.from_numpy(image).float().view(-1, *image.shape[-2:]), shares)

    @classmethod
    def phantom(cls, seed: int) -> Self:
        rng = np.random.default_rng(seed)
        chest = pose(draw_chest(rng), rng)
        image = torch.from_numpy(Scanner.random(rng).expose(chest.attenuation, rng))
        return cls(image[None], dict(zip(STRUCTURES, torch.from_numpy(chest.masks), strict=True)))

    def planes(self, structures: tuple[str, ...]) -> Tensor:
        """The image and then each structure's mask, blank where there is none."""
        blank = torch.zeros_like(self.image[0])
        return torch.stack([*self.image, *(self.masks.get(name, blank) for name in structures)])

    def labelled(self, structures: tuple[str, ...]) -> Tensor:
        return torch.tensor([float(name in self.masks) for name in structures])
