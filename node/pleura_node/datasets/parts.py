"""Joining the segments or labels that make up one structure, without losing one of a pair."""

from collections.abc import Mapping, Sequence

import cv2
import numpy as np
from numpy.typing import NDArray

from pleura_node.datasets.errors import BadLabel
from pleura_node.datasets.names import is_paired
from pleura_node.imaging.film import Mask

_MIN_SIZE_RATIO = 0.2
_MIN_MAIN_PIECE = 0.85  # of a part's area
_MAX_CROSSING = 0.05  # of the smaller part's area, beyond a straight line between the two
_MIN_LEVEL = 0.5  # of the smaller part's area, level with the other


def join_parts(
    structure: str, parts: Sequence[tuple[str, Mask]], source: str, unknown: Mapping[str, Mask] | None = None
) -> Mask:
    """`parts` have a side, or "". `unknown` holds, by label, the segments of `source` that were not recognised."""
    joined: Mask = np.logical_or.reduce([mask for _, mask in parts])
    if not is_paired(structure):
        return joined
    for label, mask in (unknown or {}).items():
        if is_pair(joined, mask):
            raise BadLabel(f"{source} has a segment, {label!r}, that looks like one side of the {structure}; rename it")
    sides = {side for side, _ in parts}
    if sides in ({"right"}, {"left"}) and joined.any():
        raise BadLabel(f"{source} has only the {sides.pop()} side of the {structure}; add the other, even if empty")
    return joined


def join_unnamed(structure: str, labels: Sequence[Mask], source: str) -> Mask:
    """Labels that nothing names: just one, or one for each side."""
    if len(labels) == 1:
        return labels[0]
    if len(labels) == 2 and is_paired(structure) and is_pair(*labels):
        return labels[0] | labels[1]
    raise BadLabel(f"{source} has several labels, which may be different structures; keep only the {structure}")


def is_pair(first: Mask, second: Mask) -> bool:
    """Two single pieces of like size, side by side and apart, whichever way up the film is."""
    smaller, larger = sorted((first, second), key=np.count_nonzero)
    area = np.count_nonzero(smaller)
    if area <= _MIN_SIZE_RATIO * np.count_nonzero(larger) or not (_is_one_piece(first) and _is_one_piece(second)):
        return False
    contact = np.count_nonzero(cv2.dilate(_bytes(larger), np.ones((3, 3), np.uint8))[smaller])
    return bool(contact < area**0.5) and (_side_by_side(smaller, larger) or _side_by_side(smaller.T, larger.T))


def _side_by_side(smaller: Mask, larger: Mask) -> bool:
    area = np.count_nonzero(smaller)
    crossing = np.minimum(smaller.sum(0), larger.sum(0)).sum()
    level = np.count_nonzero(smaller[larger.any(1)])
    return bool(crossing <= _MAX_CROSSING * area and level >= _MIN_LEVEL * area)


def _is_one_piece(mask: Mask) -> bool:
    areas = cv2.connectedComponentsWithStats(_bytes(mask))[2][1:, cv2.CC_STAT_AREA]
    return bool(areas.max() >= _MIN_MAIN_PIECE * areas.sum())


def _bytes(mask: Mask) -> NDArray[np.uint8]:
    return np.ascontiguousarray(mask, np.uint8)
