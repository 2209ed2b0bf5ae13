"""From a mask's pixel values, which may be colours and may be smoothed, to inside and outside."""

import cv2
import numpy as np
from numpy.typing import NDArray

from pleura_node.datasets.errors import BadLabel
from pleura_node.datasets.parts import join_unnamed
from pleura_node.imaging.film import Mask

_MIN_FLAT_SHARE = 0.0005  # of the picture: a value that is flat over less is no label
_MAX_LABELS = 3  # more than enough to refuse
# Distances between values, as shares of the strongest label's from the background.
_SAME_LABEL, _NEARLY, _NO_BLEND = 0.03, 0.1, 0.75
# Smoothing leaves in-between values over little of the picture, and in thin bands.
_MAX_BLENDED_SHARE = 0.25
_MAX_THICK_SHARE = 0.005  # of the mask
_MIN_BAND, _BAND_SHARE = 7, 0.02  # in pixels, and of the longer side


def to_mask(pixels: NDArray, structure: str, source: str) -> Mask:
    """`pixels` are (rows, columns) of numbers, or 8-bit RGBA. A smoothed edge is cut halfway."""
    if pixels.dtype == bool:
        return pixels
    if pixels.dtype.kind not in "uif" or not np.isfinite(pixels).all():
        raise BadLabel(f"{source} has pixels that are not numbers")
    is_colour = pixels.ndim == 3
    codes = _colour_codes(pixels) if is_colour else pixels
    background = _background(codes)
    inside = codes != background
    if not inside.any() or (codes[inside] == codes[inside][0]).all():
        return np.asarray(inside)

    values, places = np.unique(codes, return_inverse=True)
    colours = values.view(np.uint8).reshape(-1, 4) if is_colour else values[:, None]
    colours = colours.astype(float) - colours[values == background]
    labels = _labels(colours, places)
    distances = np.abs(colours[:, None] - np.stack([0 * labels[0], *labels])).max(2) / np.abs(labels).max()
    nearest = distances.argmin(1).astype(np.uint8)[places]
    if distances.min(1).max() > _NO_BLEND or not _is_smoothing((distances.min(1) > _NEARLY)[places], nearest > 0):
        raise BadLabel(f"{source} has stray values beside its label and its background; use one label a file")

    if len(labels) > 1:
        # A strong label's smoothed edge passes through the value of a weaker one, so thin lines do not count.
        solid = [_without_lines(nearest == number) for number in range(1, 1 + len(labels))]
        join_unnamed(structure, solid, source)
    return np.asarray(nearest > 0)


def _colour_codes(rgba: NDArray[np.uint8]) -> NDArray[np.uint32]:
    """One number for each colour as it shows on black. Black itself is 0, unless it is drawn on a clear ground."""
    shown = cv2.cvtColor(rgba, cv2.COLOR_RGBA2mRGBA)
    clear, dark = shown[..., 3] == 0, ~shown[..., :3].any(2)
    black = dark & ~clear
    if not clear.any() or (not dark.all() and black.sum() > clear.sum()):
        shown[..., 3] = 0
    return np.ascontiguousarray(shown).view(np.uint32)[..., 0]


def _background(codes: NDArray) -> np.generic:
    """Zero if there is any. Otherwise the commonest value of the border, as with a colour on white."""
    if not codes.all():
        return codes.dtype.type(0)
    values, counts = np.unique(np.concatenate([codes[0], codes[-1], codes[:, 0], codes[:, -1]]), return_counts=True)
    return values[counts.argmax()]


def _labels(colours: NDArray, places: NDArray) -> list[NDArray]:
    """The colours that fill flat areas, the largest first. If the mask is too thin to have any, its strongest."""
    middle = places[1:-1, 1:-1]
    neighbours = (places[:-2, 1:-1], places[2:, 1:-1], places[1:-1, :-2], places[1:-1, 2:])
    flat = np.logical_and.reduce([middle == neighbour for neighbour in neighbours])
    areas = np.bincount(middle[flat], minlength=len(colours))
    strengths = np.abs(colours).max(1)
    labels: list[NDArray] = []
    for index in np.argsort(-areas):
        if areas[index] < _MIN_FLAT_SHARE * places.size or len(labels) == _MAX_LABELS:
            break
        is_new = all(np.abs(colours[index] - label).max() > _SAME_LABEL * np.abs(label).max() for label in labels)
        if strengths[index] and is_new:
            labels.append(colours[index])
    return labels or [colours[strengths.argmax()]]


def _is_smoothing(blended: Mask, mask: Mask) -> bool:
    band = max(_MIN_BAND, round(_BAND_SHARE * max(mask.shape)))
    thick = cv2.erode(np.ascontiguousarray(blended, np.uint8), np.ones((band, band), np.uint8))
    return bool(blended.mean() <= _MAX_BLENDED_SHARE and thick.sum() <= _MAX_THICK_SHARE * mask.sum())


def _without_lines(mask: Mask) -> Mask:
    return cv2.morphologyEx(np.ascontiguousarray(mask, np.uint8), cv2.MORPH_OPEN, np.ones((3, 3), np.uint8)) > 0
