"""One film, from its pixels to all that pleura says of it."""

from functools import cached_property
from pathlib import Path
from typing import Literal

from pydicom import Dataset

from pleura_node.imaging.film import Film, Mask, UnusableFile
from pleura_node.imaging.header import claims_a_radiograph, text
from pleura_node.imaging.identity import UIDS
from pleura_node.imaging.likeness import Likeness
from pleura_node.imaging.reader import Source, read_film
from pleura_node.segmentation.dicom_objects import DerivedObjects, Segment
from pleura_node.segmentation.measurement import PixelSize, measure, pixel_size, right_half
from pleura_node.segmentation.overlay import CAPTURE_SIDE, LONGER_SIDE, draw_overlay, to_jpeg, with_caption
from pleura_node.segmentation.predictor import Predictor
from pleura_node.segmentation.quality import predict_and_judge
from pleura_shared.identity import digest
from pleura_shared.model.card import DISCLAIMER, STARTING_WEIGHTS
from pleura_shared.structures import KNOWN, by_label, structure


def model_digest(path: Path | None) -> str:
    """The SHA-256 of a model's file, or of the bundled weights."""
    return digest((path or STARTING_WEIGHTS).read_bytes())


def read_for(predictor: Predictor, source: Source) -> Film:
    return read_film(source, predictor.input_format, detail=LONGER_SIDE)


class Findings:
    """A film's masks and measurements. Making one raises `UnusableFile` unless the film is a frontal chest."""

    def __init__(self, predictor: Predictor, source: Source, model: str = "unknown") -> None:
        film = read_for(predictor, source)
        verdict = predict_and_judge(predictor, film.small(predictor.input_format))
        if not verdict.measurable:
            _require_sound_header(film)
        self._film, self._predictions = verdict.corrected(film), verdict.predictions
        self._upright = {name: found.at_size(*self._film.grey.shape) for name, found in self._predictions.items()}
        self._widths = measure(self._upright) if verdict.measurable else None
        self._pixel = pixel_size(self._film)
        self.model = model  # its digest
        self.likeness = Likeness.of(film)
        self.reasons: list[str] = [*film.doubts, *verdict.doubts]  # for a person to look
        self.notes: list[str] = [*film.notes, *_header_notes(film, self._pixel)]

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
        return to_jpeg(draw_overlay(self._film.grey, self._predictions, self._widths))

    def seg(self) -> Dataset | None:
        """A DICOM SEG, if the film is DICOM."""
        if self._derived is None:
            return None
        segments = [segment for name in self._upright for segment in self._segments(name)]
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

    def _segments(self, name: str) -> list[Segment]:
        entry, mask = structure(name), self._upright[name]
        if entry.sides is None:
            return [Segment(_label(name), entry.code, entry.colour, mask)]
        right, left = entry.sides
        on_the_right = right_half(self._predictions[name].mask, *mask.shape)
        return [
            Segment(right.meaning, right, entry.colour, mask & on_the_right),
            Segment(left.meaning, left, entry.colour, mask & ~on_the_right),
        ]


def _require_sound_header(film: Film) -> None:
    """A chest that is hard to read gets the benefit of the doubt only if its header does not speak against it."""
    if film.doubts:
        raise UnusableFile(f"it does not look like a frontal chest, and {film.doubts[0]}")
    if film.header is not None and not claims_a_radiograph(film.header):
        raise UnusableFile("it does not look like a frontal chest, and its header does not call it a radiograph")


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
