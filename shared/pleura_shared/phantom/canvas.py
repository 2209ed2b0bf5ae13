"""Drawing tools for phantoms.

One unit is the width of a usual film. x runs from the spine towards the patient's left (the image's right),
and y from the lung apices towards the feet. The canvas is larger than a film, so a pose can zoom out.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray
from scipy.interpolate import CubicSpline

Plane = NDArray[Any]  # float32, which the stubs of NumPy and OpenCV lose track of
Points = Sequence[Sequence[float]] | NDArray[np.floating]

SIDE = 336
PIXELS_PER_UNIT = 240
ORIGIN = np.array([0.7, 0.36])  # from the canvas's top left corner, in units
X = ((np.arange(SIDE, dtype=np.float32) + 0.5) / PIXELS_PER_UNIT - float(ORIGIN[0]))[None, :]
Y = ((np.arange(SIDE, dtype=np.float32) + 0.5) / PIXELS_PER_UNIT - float(ORIGIN[1]))[:, None]
_FRACTION_BITS = 4  # OpenCV takes sub-pixel positions as fixed-point integers


def blank() -> Plane:
    return np.zeros((SIDE, SIDE), np.float32)


def spline(points: Points, *, closed: bool = False, samples: int = 48) -> NDArray[np.floating]:
    """A smooth curve through the points."""
    knots = np.asarray(points, float)
    if closed:
        knots = np.vstack([knots, knots[:1]])
    steps = np.sqrt(np.linalg.norm(np.diff(knots, axis=0), axis=1)) + 1e-6  # centripetal spacing makes no loops
    along = np.concatenate([[0], np.cumsum(steps)])
    curve = CubicSpline(along, knots, bc_type="periodic" if closed else "natural")
    return np.asarray(curve(np.linspace(0, along[-1], samples)))


def on_side(side: int, points: Points) -> NDArray[np.floating]:
    """Points given for the patient's left (side 1), or their mirror image (side -1)."""
    return np.asarray(points, float) * (side, 1)


def _fixed_point(points: Points) -> NDArray[np.int32]:
    pixels = (np.asarray(points) + ORIGIN) * PIXELS_PER_UNIT - 0.5
    return np.round(pixels * 2**_FRACTION_BITS).astype(np.int32)


def polygon(points: Points) -> Plane:
    ink = np.zeros((SIDE, SIDE), np.uint8)
    cv2.fillPoly(ink, [_fixed_point(points)], (255,), cv2.LINE_8, _FRACTION_BITS)
    return ink.astype(np.float32) / 255


def strokes(lines: Iterable[tuple[Points, float, float]]) -> Plane:
    """Lines given as (points, width, value from 0 to 1). A later line paints over an earlier one."""
    ink = np.zeros((SIDE, SIDE), np.uint8)
    for points, width, value in lines:
        pixels = max(1, round(width * PIXELS_PER_UNIT))
        cv2.polylines(ink, [_fixed_point(points)], False, (255 * value,), pixels, cv2.LINE_AA, _FRACTION_BITS)
    return ink.astype(np.float32) / 255


def ellipse(x: float, y: float, half_width: float, half_height: float, edge: float = 0.1) -> Plane:
    """An ellipse whose outer `edge`, a share of its radius, fades out."""
    radius = np.sqrt(((X - float(x)) / float(half_width)) ** 2 + ((Y - float(y)) / float(half_height)) ** 2)
    return ramp(radius, 1, 1 - edge)


def ramp(values: Plane, start: float, end: float) -> Plane:
    """0 at `start`, 1 at `end`, and smooth between."""
    t = np.clip((values - float(start)) / float(end - start), 0, 1)
    return np.asarray(t * t * (3 - 2 * t), np.float32)


def blur(plane: Plane, sigma: float) -> Plane:
    """Gaussian blur. A wide one is worked out on a smaller copy."""
    pixels = max(sigma * PIXELS_PER_UNIT, 0.3)
    shrink = 2 ** int(np.clip(np.log2(pixels / 1.5), 0, 3))
    small = cv2.resize(plane, None, fx=1 / shrink, fy=1 / shrink, interpolation=cv2.INTER_AREA)
    return np.asarray(cv2.resize(cv2.GaussianBlur(small, (0, 0), pixels / shrink), plane.shape[::-1]), np.float32)


def clouds(rng: np.random.Generator, cells: int | np.integer, side: int = SIDE) -> Plane:
    """Smooth noise of about unit variance, with `cells` bumps across."""
    grid = rng.standard_normal((cells, cells), np.float32)
    return np.asarray(cv2.resize(grid, (side, side), interpolation=cv2.INTER_CUBIC), np.float32)


def thickness(outline: Plane, radius: float) -> Plane:
    """Path length, from 0 to 1, through a solid with this outline and edges rounded to `radius`."""
    inside = cv2.distanceTransform((outline > 0.5).astype(np.uint8), cv2.DIST_L2, 5)
    depth = np.minimum(inside / float(radius * PIXELS_PER_UNIT), 1)
    return np.asarray(np.sqrt(depth * (2 - depth)), np.float32)
