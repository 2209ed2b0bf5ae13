"""One film, from its pixels to all that pleura says of it."""

from functools import cached_property
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from pydicom import Dataset

from pleura_node.imaging.film import Film, Grey, Mask
from pleura_node.imaging.header import text
from pleura_node.imaging.identity import UIDS
from pleura_node.imaging.likeness import Likeness
from pleura_node.imaging.reader import Source, read_film
from pleura_node.segmentation.crops import chest_crops
from pleura_node.segmentation.dicom_objects import DerivedObjects, Segment
from pleura_node.segmentation.measurement import PixelSize, measure, pixel_size, right_half, sizes
from pleura_node.segmentation.overlay import CAPTURE_SIDE, LONGER_SIDE, draw_overlay, to_jpeg, with_caption
from pleura_node.segmentation.predictor import Predictor
from pleura_node.segmentation.quality import judge
from pleura_node.segmentation.screening import screen
from pleura_shared.errors import PleuraError
from pleura_shared.model.card import DISCLAIMER
from pleura_shared.model.dimensions import SIDE
from pleura_shared.structures import KNOWN, by_label, structure


def read_for(predictor: Predictor, source: Source, *, in_full: bool = False) -> Film:
    return read_film(source, predictor.input_format, detail=None if in_full else LONGER_SIDE)


class Findings:
    """A film's masks and measurements. Making one raises `UnusableFile` unless the film is a frontal chest."""

    def __init__(self, predictor: Predictor, source: Source, *, in_full: bool = False) -> None:
        """Only crops need a film to be decoded `in_full`."""
        film = read_for(predictor, source, in_full=in_full)
        verdict = judge(predictor, screen(film))
        self._film, self._input_format = verdict.film, predictor.input_format
        self._predictions = {name: verdict.predictions[name] for name in predictor.structures}
        self._upright = {name: found.at_size(*self._film.grey.shape) for name, found in verdict.predictions.items()}
        self._widths = measure(self._upright) if verdict.measurable else None
        self._pixel = pixel_size(self._film)
        self.model = predictor.digest
        self.likeness = Likeness.of(film)
        self.expected_score = verdict.expected_score  # the lungs' likely Jaccard index, from 0 to 100
        self.reasons: list[str] = verdict.doubts  # for a person to look
        self.notes: list[str] = [*film.notes, *_header_notes(film, self._pixel)]

    @property
    def status(self) -> Literal["ok", "review"]:
        return "review" if self.reasons else "ok"

    @cached_property
    def masks(self) -> dict[str, Mask]:
        """By structure: booleans, (rows, columns), on the input's own grid."""
        return {name: self._film.orientation.stored(self._upright[name]) for name in self._predictions}

    @cached_property
    def probabilities(self) -> dict[str, Grey]:
        """By structure: from 0 to 1, on the same grid as `masks`, and before stray parts and holes are tidied."""
        film = self._film
        upright = {name: found.probabilities_at_size(*film.grey.shape) for name, found in self._predictions.items()}
        return {name: film.orientation.stored(plane) for name, plane in upright.items()}

    @cached_property
    def image(self) -> Grey:
        """What the network saw: (256, 256), from 0 to 1, upright, framed and bone bright."""
        return self._film.small(self._input_format)

    @cached_property
    def measurements(self) -> dict[str, float]:
        """By their columns in the table. There are none without a believable pixel spacing."""
        return sizes(self._parts, self._widths, self._pixel) if self._pixel else {}

    @property
    def size_basis(self) -> str:
        """Where the millimetres hold: "detector", "corrected" or "calibrated"; or "" if there are none."""
        return self._pixel.basis if self._pixel else ""

    def crops(self) -> tuple[NDArray[np.uint8], NDArray[np.uint8]]:
        """The upright chest, and the same with all but the lungs black."""
        if "lungs" not in self._upright:
            raise PleuraError("Crops need a model that draws the lungs.")
        return chest_crops(self._film.grey, self._upright["lungs"])

    @property
    def ctr(self) -> float | None:
        """The cardiothoracic ratio, if it can be measured."""
        return self._widths.ratio if self._widths else None

    def tag(self, keyword: str) -> str:
        """A DICOM tag's text, or "" if there is none."""
        return text(self._film.header, keyword) if self._film.header else ""

    def overlay(self) -> bytes:
        """An upright JPEG with the outlines, and the lines of the ratio."""
        return to_jpeg(draw_overlay(self._film.grey, self._predictions, self._widths))

    def seg(self) -> Dataset | None:
        """A DICOM SEG, if the film is DICOM."""
        if self._derived is None:
            return None
        segments = [segment for name in self._predictions for segment in self._segments(name)]
        return self._derived.segmentation(segments, self._pixel)

    def sr(self) -> Dataset | None:
        """A TID 1500 measurement report, if the film is DICOM."""
        if self._derived is None:
            return None
        return self._derived.measurement_report(self._widths, self._pixel)

    def capture(self) -> Dataset | None:
        """The overlay as a Secondary Capture, if the film is DICOM."""
        if self._derived is None:
            return None
        ratio = "No CTR" if self.ctr is None else f"CTR {self.ctr:.2f}"
        verdict = "NEEDS REVIEW" if self.reasons else "Passed automatic checks"
        overlay = draw_overlay(self._film.grey, self._predictions, self._widths, CAPTURE_SIDE)
        return self._derived.capture(with_caption(overlay, [f"pleura. {ratio}. {verdict}.", DISCLAIMER]))

    @cached_property
    def _derived(self) -> DerivedObjects | None:
        return DerivedObjects(self._film, self.model, bool(self.reasons)) if self._film.header else None

    @cached_property
    def _parts(self) -> dict[str, tuple[Mask, ...]]:
        """Each structure's upright mask, or its right and left sides."""
        parts: dict[str, tuple[Mask, ...]] = {}
        for name, prediction in self._predictions.items():
            mask = self._upright[name]
            if structure(name).sides:
                on_the_right = right_half(prediction.at_size(SIDE, SIDE), *mask.shape)
                parts[name] = mask & on_the_right, mask & ~on_the_right
            else:
                parts[name] = (mask,)
        return parts

    def _segments(self, name: str) -> list[Segment]:
        entry = structure(name)
        named = [(side.meaning, side) for side in entry.sides] if entry.sides else [(_label(name), entry.code)]
        masks = self._parts[name]
        return [Segment(label, code, entry.colour, mask) for (label, code), mask in zip(named, masks, strict=True)]

    def _repr_jpeg_(self) -> bytes:
        return self.overlay()

    def __repr__(self) -> str:
        ratio = None if self.ctr is None else round(self.ctr, 3)
        return f"Findings(status={self.status!r}, ctr={ratio}, reasons={self.reasons})"


def _label(name: str) -> str:
    """A site's own structure must not pass for a known one, or for a side of one."""
    if name in KNOWN:
        return name.replace("_", " ").capitalize()
    label = name[0].upper() + name[1:]
    return f"{label} (local)" if by_label(name) else label


def _header_notes(film: Film, pixel: PixelSize | None) -> list[str]:
    if film.header is None:
        return []
    notes = []
    if pixel is None:
        notes.append("no believable pixel spacing, so no millimetres")
    if not all(text(film.header, keyword) for keyword in UIDS):
        notes.append("it lacks a UID, so a PACS may not link its SEG and SR to it")
    return notes
