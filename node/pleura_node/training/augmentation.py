"""Random views of a film."""

import threading
from functools import cached_property

import torch
from monai.data import set_track_meta
from monai.transforms import Compose, RandAdjustContrast, RandAffine, RandGaussianNoise, RandHistogramShift
from torch import Tensor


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
