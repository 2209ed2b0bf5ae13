"""A small picture of a film with its masks' outlines, for the report."""

import cv2
import numpy as np

from pleura_node.imaging.film import Grey, resample
from pleura_node.segmentation.measurement import Widths
from pleura_node.segmentation.predictor import Prediction

LONGER_SIDE = 512
# BGR: sky blue and orange, which colour-blind eyes tell apart
_COLOURS = {"lungs": (233, 180, 86), "heart": (0, 159, 230)}
_OTHER, _LINES = (167, 121, 204), (66, 228, 240)


def draw_overlay(grey: Grey, predictions: dict[str, Prediction], widths: Widths | None) -> bytes:
    """A JPEG, upright."""
    scale = LONGER_SIDE / max(grey.shape)
    rows, columns = (max(1, round(side * scale)) for side in grey.shape)
    picture = cv2.cvtColor((resample(grey, rows, columns) * 255).astype(np.uint8), cv2.COLOR_GRAY2BGR)
    for name, prediction in predictions.items():
        outlines, _ = cv2.findContours(
            prediction.at_size(rows, columns).view(np.uint8), cv2.RETR_LIST, cv2.CHAIN_APPROX_NONE
        )
        cv2.drawContours(picture, outlines, -1, _COLOURS.get(name, _OTHER), 2, cv2.LINE_AA)
    for span in (widths.heart, widths.chest) if widths else ():
        start, end, row = (round(value * scale) for value in (span.start, span.end, span.row))
        for line in (((start, row), (end, row)), *(((x, row - 6), (x, row + 6)) for x in (start, end))):
            cv2.line(picture, *line, _LINES, 2, cv2.LINE_AA)
    return cv2.imencode(".jpg", picture, [cv2.IMWRITE_JPEG_QUALITY, 85])[1].tobytes()
