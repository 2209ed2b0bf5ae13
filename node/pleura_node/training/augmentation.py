"""A film, randomly placed and restyled."""

import cv2
import numpy as np
import torch
from torch import Tensor

from pleura_node.imaging.film import Grey

_MAX_TURN, _MAX_STRETCH, _MAX_SHIFT = 0.06, 0.08, 0.035  # in radians, and as shares of the side
_MAX_LOG_GAMMA, _MAX_TONE_SHIFT, _MAX_GRAIN = 0.42, 0.12, 0.015
_MAX_SHADING, _MAX_FOG, _MAX_FOG_PATCHES = 0.2, 0.6, 3
_HARD = 2.0
_FOG_SIDE = 32  # it is smooth, so it is drawn small


class View:
    """The same patient, placed a little differently and on another scanner. There is no mirroring.

    A `hard` view varies twice as much, and adds uneven shading and patches of fog. A student that must agree with its
    teacher on such views learns to see through them.
    """

    def __init__(self, seed: int, *, hard: bool = False) -> None:
        self._rng, self._hard = np.random.default_rng(seed), hard
        self._strength = _HARD if hard else 1.0
        turn = self._varied(_MAX_TURN, 1)[0]
        rotation = np.array([[np.cos(turn), -np.sin(turn)], [np.sin(turn), np.cos(turn)]])
        self._linear = rotation * (1 + self._varied(_MAX_STRETCH, 2))
        self._shift = self._varied(_MAX_SHIFT, 2)

    def moved(self, planes: Tensor) -> Tensor:
        """(planes, side, side), of any side."""
        side = planes.shape[-1]
        middle = np.full(2, (side - 1) / 2)
        to_source = np.column_stack([self._linear, middle + side * self._shift - self._linear @ middle])
        flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
        moved = np.empty(planes.shape, np.float32)
        for plane, target in zip(planes.numpy(), moved, strict=True):
            cv2.warpAffine(plane, to_source, (side, side), target, flags=flags)
        return torch.from_numpy(moved)

    def film(self, image: Tensor) -> Tensor:
        """(1, side, side), from 0 to 1."""
        grey = self._restyled(self.moved(image)[0].numpy())
        return torch.from_numpy(self._veiled(grey) if self._hard else grey)[None]

    def _varied(self, limit: float, count: int) -> np.ndarray:
        return self._strength * self._rng.uniform(-limit, limit, count)

    def _restyled(self, grey: Grey) -> Grey:
        rng = self._rng
        if rng.random() < 0.8:
            grey = grey.clip(1e-6, 1) ** np.float32(np.exp(self._varied(_MAX_LOG_GAMMA, 1)[0]))
        if rng.random() < 0.2 * self._strength:  # an S-curve or its opposite, which keeps the greys in order
            bend = np.float32(self._varied(_MAX_TONE_SHIFT, 1)[0] * 4)
            grey[:] += bend * grey * (1 - grey) * (2 * grey - 1)
        if rng.random() < 0.2 * self._strength:
            grain = np.float32(self._strength * rng.uniform(0, _MAX_GRAIN))
            grey[:] += grain * rng.standard_normal(grey.shape, np.float32)
        return grey

    def _veiled(self, grey: Grey) -> Grey:
        rng, size = self._rng, grey.shape[::-1]
        shading = rng.uniform(-_MAX_SHADING, _MAX_SHADING, (3, 3)).astype(np.float32)
        rows, columns = np.ogrid[0 : 1 : _FOG_SIDE * 1j, 0 : 1 : _FOG_SIDE * 1j]
        clear = np.ones((_FOG_SIDE, _FOG_SIDE), np.float32)
        for _ in range(rng.integers(_MAX_FOG_PATCHES + 1)):
            (row, column), (height, width) = rng.uniform(0.15, 0.85, 2), rng.uniform(0.06, 0.2, 2)
            patch = np.exp(-(((rows - row) / height) ** 2) - ((columns - column) / width) ** 2)
            clear *= 1 - rng.uniform(0, _MAX_FOG) * patch
        fog = np.float32(0.8)
        fogged = fog + (grey - fog) * cv2.resize(clear, size)
        return np.asarray(fogged * (1 + cv2.resize(shading, size, interpolation=cv2.INTER_CUBIC)), np.float32)


def augment(planes: Tensor, seed: int, *, hard: bool = False) -> Tensor:
    """A `View` of a film, which is the first plane, and of its masks."""
    view = View(seed, hard=hard)
    return torch.cat([view.film(planes[:1]), view.moved(planes[1:])])
