"""The display shutter, which hides what lies outside the X-ray beam (PS3.3 C.7.6.11). Coordinates count from 1."""

import cv2
import numpy as np
from pydicom import Dataset

from pleura_node.imaging.film import Mask
from pleura_node.imaging.header import numbers, values

_EDGES = ("LeftVertical", "RightVertical", "UpperHorizontal", "LowerHorizontal")
_MAX_OVERHANG = 0.25  # of a side; coordinates further out were meant for another grid


def shuttered(shape: tuple[int, ...], header: Dataset) -> Mask | None:
    """The pixels outside the shutter. A shape whose description is incomplete or meaningless hides nothing."""
    outlines = {"RECTANGULAR": _outside_rectangle, "CIRCULAR": _outside_circle, "POLYGONAL": _outside_polygon}
    named = values(header, "ShutterShape")
    parts = [outside(shape, header) for name, outside in outlines.items() if name in named]
    valid = [part for part in parts if part is not None]
    return np.logical_or.reduce(valid) if valid else None


def _outside_rectangle(shape: tuple[int, ...], header: Dataset) -> Mask | None:
    edges = [value for edge in _EDGES for value in numbers(header, f"Shutter{edge}Edge")]
    if len(edges) != len(_EDGES):
        return None
    left, right, upper, lower = edges
    if left >= right or upper >= lower or not _on_grid(shape, [upper, left, lower, right]):
        return None
    rows, columns = np.ogrid[1 : shape[0] + 1, 1 : shape[1] + 1]
    return (columns < left) | (columns > right) | (rows < upper) | (rows > lower)


def _outside_circle(shape: tuple[int, ...], header: Dataset) -> Mask | None:
    centre, radius = numbers(header, "CenterOfCircularShutter"), numbers(header, "RadiusOfCircularShutter")
    if len(centre) != 2 or not radius or radius[0] <= 0 or not _on_grid(shape, centre):
        return None
    rows, columns = np.ogrid[1 : shape[0] + 1, 1 : shape[1] + 1]
    return (rows - centre[0]) ** 2 > radius[0] ** 2 - (columns - centre[1]) ** 2


def _outside_polygon(shape: tuple[int, ...], header: Dataset) -> Mask | None:
    vertices = numbers(header, "VerticesOfThePolygonalShutter")
    if len(vertices) < 6 or len(vertices) % 2 or not _on_grid(shape, vertices):
        return None
    corners = np.array(vertices, np.int32).reshape(-1, 2)[:, ::-1] - 1
    return cv2.fillPoly(np.zeros(shape, np.uint8), [corners], (1,)) == 0


def _on_grid(shape: tuple[int, ...], coordinates: list[float]) -> bool:
    """`coordinates` are a row, a column, a row and so on."""
    shares = np.reshape(coordinates, (-1, 2)) / shape
    return bool(shares.min() >= -_MAX_OVERHANG and shares.max() <= 1 + _MAX_OVERHANG)
