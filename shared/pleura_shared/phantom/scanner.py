"""From a chest to a film: where the patient stands, and how a vendor's machine renders the beam."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import cv2
import numpy as np

from pleura_shared.phantom.canvas import ORIGIN, PIXELS_PER_UNIT, Plane, blur, clouds, ramp
from pleura_shared.phantom.chest import Body

_WARP_CELLS = 32  # the pose is smooth, so it is worked out on a coarse grid
_MARKERS = ("L", "R", "PA", "AP", "PORTABLE", "ERECT", "SUPINE")


@dataclass(frozen=True)
class Posed:
    """On a film's square."""

    attenuation: Plane
    masks: Plane  # (structures, rows, columns), from 0 to 1


def pose(
    body: Body, rng: np.random.Generator, side: int = 256, *, nearness: float = 1.0, mask_side: int | None = None
) -> Posed:
    """The part of the body that falls on a square film, after a random shift, turn, zoom and bend."""
    odd = 1.8 if rng.random() < 0.25 else 1.0  # children and bedside films
    zoom, aspect = np.exp(np.clip(rng.normal((0.03, 0.01), (0.09 * odd, 0.05 + 0.015 * odd)), -0.4, 0.25))
    zoom *= nearness
    turn, lean, bend = rng.normal(0, 0.035 * odd), rng.normal(0, 0.025), rng.uniform(0.003, 0.014)
    axis = (np.arange(_WARP_CELLS, dtype=np.float32) + 0.5) / _WARP_CELLS - 0.5
    across, down = axis[None, :] / zoom * aspect, axis[:, None] / zoom / aspect
    x = across + (lean - turn) * down + rng.normal(0, 0.022 * odd) + bend * clouds(rng, 5, _WARP_CELLS)
    y = down + turn * across + rng.normal(0.375, 0.037 * odd) + bend * clouds(rng, 5, _WARP_CELLS)
    coarse = ((np.dstack([x, y]) + ORIGIN) * PIXELS_PER_UNIT - 0.5).astype(np.float32)
    mask_side = mask_side or side
    attenuation = _sampled([body.attenuation], coarse, side)[0]
    masks = _sampled(body.masks, coarse, mask_side)
    if rng.random() < 0.3:  # collimator blades or the unexposed margin of a scanned film
        margins = np.maximum(0, rng.uniform(-0.05, (0.05, 0.25, 0.09, 0.09)))
        attenuation[~_within(margins, side)] = rng.choice([0, 0, rng.uniform(0, 1.6)])
        masks *= _within(margins, mask_side)
    return Posed(attenuation, masks / np.float32(255))


def _sampled(planes: Iterable[Plane], coarse: Plane, side: int) -> Plane:
    source = cv2.resize(coarse, (side, side))
    sampled = [cv2.remap(plane, source, None, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE) for plane in planes]
    return np.array(sampled, np.float32).reshape(-1, side, side)


def _within(margins: Plane, side: int) -> Plane:
    top, bottom, left, right = (margins * side).astype(int)
    inside = np.zeros((side, side), bool)
    inside[top : side - bottom, left : side - right] = True
    return inside


@dataclass(frozen=True)
class Scanner:
    """One machine's style."""

    midpoint: float = 0.75  # the attenuation that comes out mid-grey
    contrast: float = 4.0
    equalisation: float = 0.2  # how much of the large-scale shading is taken out
    local_contrast: float = 0.3
    sharpness: float = 0.0  # negative blurs
    noise: float = 0.008
    black: float = 0.0
    white: float = 1.0
    shading: float = 0.0  # from an uneven beam, a tilted grid or scatter
    burn: float = 0.0  # the share of the grey scale that is lost to pure white

    @classmethod
    def random(cls, rng: np.random.Generator) -> Self:
        uniform = rng.uniform
        flat = rng.random() < 0.3
        return cls(
            midpoint=uniform(0.3, 1.05),
            contrast=uniform(1.2, 6),
            equalisation=uniform(0, 0.75),
            local_contrast=uniform(1, 3) if rng.random() < 0.1 else max(0, uniform(-0.6, 1.3)),
            sharpness=uniform(-0.9, 1.0),
            noise=uniform(0.02, 0.05) if rng.random() < 0.1 else uniform(0, 0.13) ** 2,
            black=uniform(0, 0.3) * (rng.random() < 0.3),
            white=uniform(0.45, 0.9) if flat else uniform(0.9, 1.08),
            shading=uniform(0, 0.12) * (rng.random() < 0.3),
            burn=uniform(0, 0.25) * (rng.random() < 0.12),
        )

    def expose(self, attenuation: Plane, rng: np.random.Generator) -> Plane:
        """A film from 0 (air) to 1, bone bright."""
        side = len(attenuation)
        scale = side / 256
        shaded = attenuation + self.shading * clouds(rng, 3, side)
        film = 1 / (1 + np.exp(self.contrast * (self.midpoint - shaded)))
        film -= self.equalisation * blur(film, 0.09 * scale) * ramp(attenuation, -0.1, 0.4)
        film += self.local_contrast * (film - blur(film, 0.025 * scale))
        film += self.sharpness * (film - blur(film, 0.005 * scale))
        darkest, brightest = np.quantile(film[::4, ::4], (0.005, 0.995)).tolist()
        film = (film - darkest) / (brightest - darkest + 1e-6)
        if self.burn:
            film = np.minimum(film / (1 - self.burn), 1)
        film = self.black + (self.white - self.black) * film
        film += self.noise * self.white * rng.standard_normal(film.shape, np.float32)
        return _marked((np.clip(film, 0, 1) * 255).astype(np.uint8), rng).astype(np.float32) / 255


def _marked(grey: Plane, rng: np.random.Generator) -> Plane:
    """Lead letters and burnt-in words. They are often the wrong way round, so they say nothing of the film."""
    side = len(grey)
    facing = rng.choice((1, -1))
    page = np.ascontiguousarray(grey[:, ::facing])
    for _ in range(rng.integers(0, 3)):
        corner = (int(side * (rng.uniform(0.01, 0.2) + 0.72 * rng.integers(2))), int(side * rng.uniform(0.05, 0.2)))
        size, ink = rng.uniform(0.25, 0.7) * side / 256, (255.0 * (rng.random() < 0.85),)
        cv2.putText(page, str(rng.choice(_MARKERS)), corner, 0, size, ink, max(1, round(side / 256)))
    return page[:, ::facing]
