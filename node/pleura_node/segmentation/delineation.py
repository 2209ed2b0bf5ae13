"""A film with its masks, whoever drew them, and all that follows from those: measurements, pictures and DICOM."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from pydicom import Dataset

from pleura_node.imaging.film import Film, Mask, resample
from pleura_node.imaging.header import text
from pleura_node.imaging.identity import UIDS
from pleura_node.segmentation.crops import chest_crops
from pleura_node.segmentation.dicom_objects import DerivedObjects, Involvement, Segment
from pleura_node.segmentation.measurement import PixelSize, measure, pixel_size, right_half, sizes
from pleura_node.segmentation.overlay import CAPTURE_SIDE, Shape, draw_overlay, to_jpeg, with_caption
from pleura_shared.errors import PleuraError
from pleura_shared.model.card import DISCLAIMER
from pleura_shared.model.dimensions import SIDE
from pleura_shared.structures import KNOWN, by_label, structure


@dataclass(frozen=True)
class FixedMask:
    """A shape that is known pixel by pixel, on the upright film."""

    upright: Mask

    def at_size(self, rows: int, columns: int) -> Mask:
        return resample(self.upright.view(np.uint8) * np.uint8(255), rows, columns) > 127


class Delineation:
    """`film` is upright. Only the `drawn` shapes are given out, but any may be measured."""

    def __init__(
        self,
        film: Film,
        shapes: Mapping[str, Shape],
        model: str,
        *,
        reasons: list[str],
        measurable: bool,
        expected_score: float | None,
        drawn: Iterable[str] | None = None,
        by_person: Mapping[str, Involvement] | None = None,
    ) -> None:
        self._film, self.by_person = film, by_person or {}
        self._shapes = {name: shapes[name] for name in drawn or shapes}
        self._upright = {name: shape.at_size(*film.grey.shape) for name, shape in shapes.items()}
        self._widths = measure(self._upright) if measurable else None
        self._pixel = pixel_size(film)
        self.model = model  # its digest
        self.expected_score = expected_score  # the lungs' likely Jaccard index, from 0 to 100
        self.reasons = reasons  # for a person to look
        self.notes: list[str] = [*film.notes, *_header_notes(film, self._pixel)]

    @property
    def status(self) -> Literal["ok", "review"]:
        return "review" if self.reasons else "ok"

    @cached_property
    def masks(self) -> dict[str, Mask]:
        """By structure: booleans, (rows, columns), on the input's own grid."""
        return {name: self._film.orientation.stored(self._upright[name]) for name in self._shapes}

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
        return to_jpeg(draw_overlay(self._film.grey, self._shapes, self._widths))

    def seg(self) -> Dataset | None:
        """A DICOM SEG, if the film is DICOM."""
        if self._derived is None:
            return None
        segments = [segment for name in self._shapes for segment in self._segments(name)]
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
        overlay = draw_overlay(self._film.grey, self._shapes, self._widths, CAPTURE_SIDE)
        return self._derived.capture(with_caption(overlay, [f"pleura. {ratio}. {verdict}.", DISCLAIMER]))

    @cached_property
    def _derived(self) -> DerivedObjects | None:
        if not self._film.header:
            return None
        return DerivedObjects(self._film, self.model, bool(self.reasons), self.by_person)

    @cached_property
    def _parts(self) -> dict[str, tuple[Mask, ...]]:
        """Each structure's upright mask, or its right and left sides."""
        parts: dict[str, tuple[Mask, ...]] = {}
        for name, shape in self._shapes.items():
            mask = self._upright[name]
            if structure(name).sides:
                on_the_right = right_half(shape.at_size(SIDE, SIDE), *mask.shape)
                parts[name] = mask & on_the_right, mask & ~on_the_right
            else:
                parts[name] = (mask,)
        return parts

    def _segments(self, name: str) -> list[tuple[Segment, Mask]]:
        entry = structure(name)
        named = [(side.meaning, side) for side in entry.sides] if entry.sides else [(_label(name), entry.code)]
        parts = zip(named, self._parts[name], strict=True)
        return [(Segment(label, code, entry.colour, self.by_person.get(name)), mask) for (label, code), mask in parts]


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
