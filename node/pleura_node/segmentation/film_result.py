"""One film, from its pixels to all that pleura says of it."""

from functools import cached_property
from typing import Literal

from pydicom import Dataset

from pleura_node.imaging.film import Mask
from pleura_node.imaging.header import text
from pleura_node.imaging.reader import Source, read_film
from pleura_node.segmentation import dicom_objects
from pleura_node.segmentation.measurement import measure, right_half, spacing_mm
from pleura_node.segmentation.overlay import LONGER_SIDE, draw_overlay
from pleura_node.segmentation.predictor import Predictor
from pleura_node.segmentation.quality import predict_and_judge


class Findings:
    """A film's masks and measurements. Making one raises `UnusableFile` unless the film is a frontal chest."""

    def __init__(self, predictor: Predictor, source: Source) -> None:
        film = read_film(source, predictor.input_format, detail=LONGER_SIDE)
        verdict = predict_and_judge(predictor, film.small(predictor.input_format))
        self._film, self._predictions = verdict.corrected(film), verdict.predictions
        self._upright = {name: found.at_size(*self._film.grey.shape) for name, found in self._predictions.items()}
        self._widths = measure(self._upright) if verdict.measurable else None
        self._spacing_mm, spacing_note = spacing_mm(self._film)
        self.reasons: list[str] = verdict.doubts  # for a person to look
        self.notes: list[str] = [*film.notes, *filter(None, [spacing_note])]

    @property
    def status(self) -> Literal["ok", "review"]:
        return "review" if self.reasons else "ok"

    @cached_property
    def masks(self) -> dict[str, Mask]:
        """By structure: booleans, (rows, columns), on the input's own grid."""
        return {name: self._film.orientation.stored(mask) for name, mask in self._upright.items()}

    @property
    def ctr(self) -> float | None:
        """The cardiothoracic ratio, if it can be measured."""
        return self._widths.ratio if self._widths else None

    def tag(self, keyword: str) -> str:
        """A DICOM tag's text, or "" if there is none."""
        return text(self._film.header, keyword) if self._film.header else ""

    def overlay(self) -> bytes:
        """An upright JPEG with the outlines, and the lines of the ratio."""
        return draw_overlay(self._film.grey, self._predictions, self._widths)

    def seg(self) -> Dataset | None:
        """A DICOM SEG, if the film is DICOM."""
        if self._source is None:
            return None
        segments = dict(self._upright)
        if (lungs := segments.pop("lungs", None)) is not None:
            right = right_half(self._predictions["lungs"].mask, *lungs.shape)
            segments = {"right lung": lungs & right, "left lung": lungs & ~right, **segments}
        return dicom_objects.segmentation(self._film, self._source, segments, self.reasons)

    def sr(self) -> Dataset | None:
        """A TID 1500 measurement report, if the film is DICOM."""
        if self._source is None:
            return None
        return dicom_objects.measurement_report(self._film, self._source, self._widths, self._spacing_mm, self.reasons)

    @cached_property
    def _source(self) -> Dataset | None:
        return dicom_objects.source_header(self._film) if self._film.header else None
