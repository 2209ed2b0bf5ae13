"""The cardiothoracic ratio, and the two lungs as separate masks. All masks here are upright."""

from dataclasses import dataclass

import cv2
import numpy as np

from pleura_node.imaging.film import Film, Mask
from pleura_node.imaging.header import values

_BELIEVABLE_WIDTH_MM = (120, 600)  # of a whole film, from a baby's to the largest detector's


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


def measure(masks: dict[str, Mask]) -> Widths | None:
    if not all(name in masks and masks[name].any() for name in ("lungs", "heart")):
        return None
    return Widths(Span.of(masks["heart"]), Span.of(masks["lungs"]))


def _midline(lungs: Mask) -> int:
    """The column, in the middle third of the lungs' extent, that holds the least lung."""
    if not lungs.any():
        return lungs.shape[1] // 2
    span = Span.of(lungs)
    first, last = span.start + span.width // 3, span.end - span.width // 3
    heights = lungs[:, first:last].sum(0)
    return first + int(np.median(np.flatnonzero(heights == heights.min())))


def right_and_left(lungs: Mask) -> tuple[Mask, Mask]:
    """The patient's right lung is on the image's left. Lungs that touch are cut at the midline."""
    count, parts, sizes, centres = cv2.connectedComponentsWithStats(lungs.view(np.uint8))
    areas = sizes[1:, cv2.CC_STAT_AREA]
    large = 1 + np.flatnonzero(areas > 0.02 * areas.sum())
    if len(large) == 2:
        between = centres[large, 0].mean()
        right = np.append(False, centres[1:count, 0] < between)[np.asarray(parts, np.int32)]
    elif lungs.any() and Span.of(lungs).width < 0.45 * lungs.shape[1]:  # one lung alone
        right = lungs & (centres[1:, 0].mean() < lungs.shape[1] / 2)
    else:
        right = lungs & (np.arange(lungs.shape[1]) < _midline(lungs))
    return right, lungs & ~right


def right_half(lungs: Mask, rows: int, columns: int) -> Mask:
    """The pixels of a larger grid that are nearer to the right lung than to the left."""
    right, left = (cv2.distanceTransform((~side).view(np.uint8), cv2.DIST_L2, 3) for side in right_and_left(lungs))
    return cv2.resize((right < left).view(np.uint8), (columns, rows), interpolation=cv2.INTER_NEAREST).view(bool)


def spacing_mm(film: Film) -> tuple[float | None, str]:
    """The width of an upright pixel, if it is believable, and a note where a DICOM film has none."""
    if film.header is None:
        return None, ""
    for keyword in ("PixelSpacing", "ImagerPixelSpacing"):
        try:
            spacing = float(values(film.header, keyword)[0 if film.orientation.transpose else 1])
        except (IndexError, ValueError, TypeError):
            continue
        if _BELIEVABLE_WIDTH_MM[0] <= spacing * film.grey.shape[1] <= _BELIEVABLE_WIDTH_MM[1]:
            return spacing, ""
    return None, "no believable pixel spacing, so no millimetres"
