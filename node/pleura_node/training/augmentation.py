"""A film, randomly placed and restyled."""

import threading
from functools import cached_property

import cv2
import numpy as np
import torch
from monai.transforms import Compose, RandAdjustContrast, RandGaussianNoise, RandHistogramShift
from monai.utils import convert_to_tensor
from torch import Tensor

_MAX_TURN, _MAX_STRETCH, _MAX_SHIFT = 0.06, 0.08, 0.035  # in radians, and as shares of the side


class _Transforms(threading.local):
    """MONAI's random transforms keep state, so each thread has its own."""

    @cached_property
    def restyle(self) -> Compose:
        return Compose(
            [RandAdjustContrast(0.8, (0.65, 1.5)), RandHistogramShift(4, 0.2), RandGaussianNoise(0.2, std=0.015)]
        )


_transforms = _Transforms()


def augment(planes: Tensor, seed: int) -> Tensor:
    """The same patient, placed a little differently and on another scanner. There is no mirroring."""
    moved = _moved(planes, np.random.default_rng(seed))
    restyled = _transforms.restyle.set_random_state(seed)(moved[:1])
    moved[:1] = convert_to_tensor(restyled, track_meta=False)
    return moved


def _moved(planes: Tensor, rng: np.random.Generator) -> Tensor:
    side = planes.shape[-1]
    turn, middle = rng.uniform(-_MAX_TURN, _MAX_TURN), np.full(2, (side - 1) / 2)
    rotation = np.array([[np.cos(turn), -np.sin(turn)], [np.sin(turn), np.cos(turn)]])
    linear = rotation * (1 + rng.uniform(-_MAX_STRETCH, _MAX_STRETCH, 2))
    shift = side * rng.uniform(-_MAX_SHIFT, _MAX_SHIFT, 2)
    to_source = np.column_stack([linear, middle + shift - linear @ middle])
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    moved = [cv2.warpAffine(plane, to_source, (side, side), flags=flags) for plane in planes.numpy()]
    return torch.from_numpy(np.stack(moved))
