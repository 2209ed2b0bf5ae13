"""A picture of a film with its masks' outlines, for the report and for a PACS."""

from collections.abc import Mapping
from typing import Protocol

import cv2
import numpy as np
from numpy.typing import NDArray

from pleura_node.imaging.film import Grey, Mask, resample
from pleura_node.segmentation.measurement import Widths
from pleura_shared.structures import structure

LONGER_SIDE, CAPTURE_SIDE = 512, 1024
RATIO_COLOUR = (240, 228, 66)
_TICK = 6  # pixels on either side of a line's end
_FONT, _LINE_HEIGHT, _MARGIN = cv2.FONT_HERSHEY_SIMPLEX, 30, 10
Picture = NDArray[np.uint8]  # (rows, columns, 3), RGB


class Shape(Protocol):
    def at_size(self, rows: int, columns: int) -> Mask:
        """Its mask on the whole upright film."""


def draw_overlay(
    grey: Grey, shapes: Mapping[str, Shape], widths: Widths | None, longer_side: int = LONGER_SIDE
) -> Picture:
    """Upright."""
    scale = longer_side / max(grey.shape)
    rows, columns = (max(1, round(side * scale)) for side in grey.shape)
    picture = cv2.cvtColor((resample(grey, rows, columns) * 255).astype(np.uint8), cv2.COLOR_GRAY2RGB)
    for name, shape in shapes.items():
        mask = shape.at_size(rows, columns).view(np.uint8)
        outlines, _ = cv2.findContours(mask, cv2.RETR_LIST, cv2.CHAIN_APPROX_NONE)
        cv2.drawContours(picture, outlines, -1, structure(name).colour, 2, cv2.LINE_AA)
    for span in (widths.heart, widths.chest) if widths else ():
        start, end, row = (round(value * scale) for value in (span.start, span.end, span.row))
        cv2.line(picture, (start, row), (end, row), RATIO_COLOUR, 2, cv2.LINE_AA)
        for column in (start, end):
            cv2.line(picture, (column, row - _TICK), (column, row + _TICK), RATIO_COLOUR, 2, cv2.LINE_AA)
    return np.asarray(picture, np.uint8)


def with_caption(picture: Picture, lines: list[str]) -> Picture:
    """The lines go in a strip below it, where they hide nothing."""
    strip = np.zeros((_LINE_HEIGHT * len(lines) + _MARGIN, *picture.shape[1:]), np.uint8)
    for number, line in enumerate(lines, 1):
        cv2.putText(strip, line, (_MARGIN, _LINE_HEIGHT * number - 4), _FONT, 0.7, (255, 255, 255), 1, cv2.LINE_AA)
    return np.vstack([picture, strip])


def to_jpeg(picture: Picture) -> bytes:
    return cv2.imencode(".jpg", cv2.cvtColor(picture, cv2.COLOR_RGB2BGR), [cv2.IMWRITE_JPEG_QUALITY, 85])[1].tobytes()
