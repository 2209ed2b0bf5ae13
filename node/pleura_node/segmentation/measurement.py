"""The cardiothoracic ratio, sizes in millimetres, and the two sides of a paired structure. Masks here are upright."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

import cv2
import numpy as np

from pleura_node.imaging.film import Film, Mask
from pleura_node.imaging.header import number, numbers, text
from pleura_shared.structures import Concept, structure

RATIO_OF = ("lungs", "heart")
_BELIEVABLE_WIDTH_MM = (120, 600)  # of a whole film, from a baby's to the largest detector's
_MAX_MAGNIFICATION = 2.0
_SPACING_ROUNDING = 0.005  # two tags that differ by less give one spacing
_MIN_PART = 0.02  # of the mask's area; a smaller part is a speck
_MAX_LONE_WIDTH = 0.45  # of the film's; a narrower mask is one side alone
Spacing = tuple[float, float]  # millimetres between the stored rows, and between the stored columns


@dataclass(frozen=True)
class Span:
    """A horizontal extent, in pixel edges, and the row on which to draw it."""

    start: int
    end: int
    row: int

    @classmethod
    def of(cls, mask: Mask) -> "Span":
        columns = np.flatnonzero(mask.any(0))
        rows = np.flatnonzero(mask[:, columns[0]]).mean(), np.flatnonzero(mask[:, columns[-1]]).mean()
        return cls(int(columns[0]), int(columns[-1]) + 1, int(np.mean(rows)))

    @property
    def width(self) -> int:
        return self.end - self.start


@dataclass(frozen=True)
class Widths:
    heart: Span
    chest: Span  # between the outer edges of the lungs

    @property
    def ratio(self) -> float:
        return self.heart.width / self.chest.width


@dataclass(frozen=True)
class PixelSize:
    """The beam spreads, so a chest is larger at the detector than it is, unless that was corrected or calibrated."""

    spacing: Spacing  # as the header gives it
    width_mm: float  # of an upright pixel, on this basis
    height_mm: float
    basis: Literal["detector", "corrected", "calibrated"]


def measure(masks: dict[str, Mask]) -> Widths | None:
    if not all(name in masks and masks[name].any() for name in RATIO_OF):
        return None
    return Widths(Span.of(masks["heart"]), Span.of(masks["lungs"]))


def size_columns(structures: Iterable[str]) -> list[str]:
    """The names of all that `sizes` can give for these structures."""
    columns = ["heart_width_mm", "chest_width_mm"]
    for name in structures:
        sides = structure(name).sides
        columns += [column for side in sides for column in _side_columns(side)] if sides else [f"{name}_area_cm2"]
    return list(dict.fromkeys(columns))


def sizes(parts: dict[str, tuple[Mask, ...]], widths: Widths | None, pixel: PixelSize) -> dict[str, float]:
    """`parts` has each structure's mask, or its right and left sides."""

    def area_cm2(mask: Mask) -> float:
        return np.count_nonzero(mask) * pixel.width_mm * pixel.height_mm / 100

    found = {}
    if widths:
        found["heart_width_mm"] = widths.heart.width * pixel.width_mm
        found["chest_width_mm"] = widths.chest.width * pixel.width_mm
    for name, masks in parts.items():
        if not (sides := structure(name).sides):
            found.setdefault(f"{name}_area_cm2", area_cm2(masks[0]))  # a site's "left_lung" must not replace ours
            continue
        for side, mask in zip(sides, masks, strict=True):
            _, _, columns, rows = cv2.boundingRect(mask.view(np.uint8))
            figures = area_cm2(mask), columns * pixel.width_mm, rows * pixel.height_mm
            found |= dict(zip(_side_columns(side), figures, strict=True))
    return {column: round(float(figure), 1) for column, figure in found.items()}


def _side_columns(side: Concept) -> list[str]:
    name = side.meaning.lower().replace(" ", "_")
    return [f"{name}_area_cm2", f"{name}_width_mm", f"{name}_height_mm"]


def _midline(pair: Mask) -> int:
    """The column, in the middle third of the mask's extent, that holds the least of it."""
    if not pair.any():
        return pair.shape[1] // 2
    span = Span.of(pair)
    first, last = span.start + span.width // 3, span.end - span.width // 3
    heights = pair[:, first:last].sum(0)
    return first + int(np.median(np.flatnonzero(heights == heights.min())))


def right_and_left(pair: Mask) -> tuple[Mask, Mask]:
    """The patient's right is on the image's left. Sides that touch are cut at the midline."""
    count, parts, statistics, centres = cv2.connectedComponentsWithStats(pair.view(np.uint8))
    areas = statistics[1:, cv2.CC_STAT_AREA]
    large = 1 + np.flatnonzero(areas > _MIN_PART * areas.sum())
    if len(large) == 2:
        between = centres[large, 0].mean()
        right = np.append(False, centres[1:count, 0] < between)[np.asarray(parts, np.int32)]
    elif pair.any() and Span.of(pair).width < _MAX_LONE_WIDTH * pair.shape[1]:
        right = pair & (centres[1:, 0].mean() < pair.shape[1] / 2)
    else:
        right = pair & (np.arange(pair.shape[1]) < _midline(pair))
    return right, pair & ~right


def right_half(pair: Mask, rows: int, columns: int) -> Mask:
    """The pixels of a larger grid that are nearer to the right side than to the left."""
    right, left = (cv2.distanceTransform((~side).view(np.uint8), cv2.DIST_L2, 3) for side in right_and_left(pair))
    nearer = (right < left).take(np.arange(columns) * pair.shape[1] // columns, 1)
    return nearer.take(np.arange(rows) * pair.shape[0] // rows, 0)


def pixel_size(film: Film) -> PixelSize | None:
    """None unless the header gives a believable spacing (PS3.3 10.7.1.1 and C.8.11.5)."""
    if film.header is None:
        return None
    stated = _believable(film, numbers(film.header, "PixelSpacing"))
    at_detector = _believable(film, numbers(film.header, "ImagerPixelSpacing"))
    if not (spacing := stated or at_detector):
        return None
    width, height = _across(film, spacing), _across(film, spacing[::-1])
    differs = stated and at_detector and not np.allclose(stated, at_detector, rtol=_SPACING_ROUNDING)
    if stated and (differs or text(film.header, "PixelSpacingCalibrationType")):
        return PixelSize(spacing, width, height, "calibrated")
    magnification = number(film.header, "EstimatedRadiographicMagnificationFactor") or 1
    if 1 < magnification <= _MAX_MAGNIFICATION:
        return PixelSize(spacing, width / magnification, height / magnification, "corrected")
    return PixelSize(spacing, width, height, "detector")


def _believable(film: Film, stated: list[float]) -> Spacing | None:
    if len(stated) not in (1, 2) or min(stated) <= 0:
        return None
    spacing = stated[0], stated[-1]
    narrowest, widest = _BELIEVABLE_WIDTH_MM
    return spacing if narrowest <= _across(film, spacing) * film.grey.shape[1] <= widest else None


def _across(film: Film, spacing: Spacing) -> float:
    return spacing[0 if film.orientation.transpose else 1]
