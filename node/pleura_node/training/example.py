"""One labelled film as the networks see it, and random views of it."""

import threading
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import torch
from monai.data import set_track_meta
from monai.transforms import Compose, RandAdjustContrast, RandAffine, RandGaussianNoise, RandHistogramShift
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


class _Transforms(threading.local):
    """MONAI's random transforms keep state, so each thread has its own."""

    @cached_property
    def move(self) -> RandAffine:
        return RandAffine(
            prob=1,
            rotate_range=0.06,
            translate_range=(9, 9),
            scale_range=(0.08, 0.08),
            spatial_size=(256, 256),
            cache_grid=True,
            padding_mode="zeros",
        )

    @cached_property
    def restyle(self) -> Compose:
        return Compose(
            [RandAdjustContrast(0.8, (0.65, 1.5)), RandHistogramShift(4, 0.2), RandGaussianNoise(0.2, std=0.015)]
        )


set_track_meta(False)  # nothing here inverts a transform, and tracking them costs time
_transforms = _Transforms()


def augment(planes: Tensor, seed: int) -> Tensor:
    """The same patient, placed a little differently and on another scanner. There is no mirroring."""
    moved = _transforms.move.set_random_state(seed)(planes)
    return torch.cat([_transforms.restyle.set_random_state(seed)(moved[:1]), moved[1:]])
