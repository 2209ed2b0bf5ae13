"""DICOM SEG, a TID 1500 measurement report and a Secondary Capture, for one film."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Literal

import highdicom as hd
import numpy as np
from pydicom import Dataset, config, uid
from pydicom.dataset import FileMetaDataset
from pydicom.sr.coding import Code
from pydicom.valuerep import format_number_as_ds

from pleura_node.imaging.film import Film, Mask
from pleura_node.imaging.header import MANUFACTURER, OVERLAY_IMAGE_TYPE, RADIOGRAPH_CLASSES, numbers, text, values
from pleura_node.imaging.identity import REQUIRED, UIDS, UTF_8, copy_identity
from pleura_node.segmentation.dicom_form import Form
from pleura_node.segmentation.measurement import RATIO_OF, PixelSize, Span, Widths
from pleura_node.segmentation.overlay import Picture
from pleura_shared import __version__
from pleura_shared.model.card import DISCLAIMER
from pleura_shared.structures import PRIVATE_SCHEME, Concept

_ANATOMY = Code("91723000", "SCT", "Anatomical Structure")
_ARTIFICIAL_INTELLIGENCE = Code("123110", "DCM", "Artificial Intelligence")
# No standard scheme has a code for the radiographic cardiothoracic ratio, or for where millimetres were taken.
_RATIO = Code("CTR", PRIVATE_SCHEME, "Cardiothoracic ratio")
_METHODS = {
    "detector": Code("AT_DETECTOR", PRIVATE_SCHEME, "At the detector, not corrected for magnification"),
    "corrected": Code("CORRECTED", PRIVATE_SCHEME, "In the patient, corrected by the stated magnification"),
    "calibrated": Code("CALIBRATED", PRIVATE_SCHEME, "In the patient, by the image's calibrated pixel spacing"),
}
_DEVICE_UID = uid.generate_uid(entropy_srcs=["pleura"])
_NOMINAL_PLANE = [1.0, 0.0, 0.0, 0.0, 1.0, 0.0]  # what viewers assume of an image that has none
_SEG_SERIES, _SR_SERIES, _CAPTURE_SERIES = 9001, 9002, 9003
_BY_A_PERSON = Code("BY_A_PERSON", PRIVATE_SCHEME, "Work of a person")

Involvement = Literal["accepted", "corrected", "drawn"]  # what a person did to a mask
_ALGORITHM_TYPES = {None: "AUTOMATIC", "accepted": "SEMIAUTOMATIC", "corrected": "SEMIAUTOMATIC", "drawn": "MANUAL"}
_MADE_UP_UIDS = {keyword: str(hd.UID()) for keyword in UIDS}  # a form has these in place of a film's
_MEASURED = ("NumericValue", "FloatingPointValue", "GraphicData")


@dataclass(frozen=True)
class Segment:
    label: str
    code: Concept
    colour: tuple[int, int, int]
    by_person: Involvement | None = None


@dataclass(frozen=True)
class _Kind:
    """All that a form depends on. It holds nothing that names a film or a patient."""

    model: str
    needs_review: bool
    by_person: tuple[tuple[str, Involvement], ...]
    sop_class: str
    modality: str
    lossy: bool

    def source(self) -> Dataset:
        """What highdicom needs of a film. It is shown no names or IDs, for it would refuse or re-encode odd ones."""
        source = _item(SOPClassUID=self.sop_class, Rows=1, Columns=1, **_MADE_UP_UIDS, **dict.fromkeys(REQUIRED, ""))
        source.Modality = self.modality
        source.file_meta = FileMetaDataset()
        source.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
        if self.lossy:
            source.LossyImageCompression = "01"
        return source

    def new_series(self, number: int) -> dict[str, Any]:
        title = "pleura and a person" if self.by_person else "pleura"
        if self.needs_review:
            title = "pleura, NEEDS REVIEW"
        return {
            "series_instance_uid": hd.UID(),
            "series_number": number,
            "series_description": f"{title}. {DISCLAIMER}",  # a PACS lists this
            "sop_instance_uid": hd.UID(),
            "instance_number": 1,
            "manufacturer": MANUFACTURER,
            "manufacturer_model_name": MANUFACTURER,
            "software_versions": [__version__, self.model],
            "device_serial_number": "none",
        }


class DerivedObjects:
    """Each joins the film's study as a series of its own. `model` is the digest of the model's file."""

    def __init__(self, film: Film, model: str, needs_review: bool, by_person: Mapping[str, Involvement]) -> None:
        assert film.header is not None
        self._film, self._header = film, film.header
        sop_class, modality = text(film.header, "SOPClassUID"), text(film.header, "Modality")
        self._kind = _Kind(
            model,
            needs_review,
            tuple(by_person.items()),
            sop_class if sop_class in RADIOGRAPH_CLASSES else uid.SecondaryCaptureImageStorage,
            modality if modality in ("CR", "DX") else "OT",
            lossy=text(film.header, "LossyImageCompression") == "01",
        )
        self._uids = {made_up: _own_uid(film.header, keyword) for keyword, made_up in _MADE_UP_UIDS.items()}

    def segmentation(self, masks: Sequence[tuple[Segment, Mask]], pixel: PixelSize | None) -> Dataset:
        """`masks` are upright."""
        seg = _segmentation_form(self._kind, tuple(segment for segment, _ in masks)).filled(self._uids)
        frames = np.stack([self._film.orientation.stored(mask) for _, mask in masks])
        bits = np.packbits(frames, bitorder="little").tobytes()  # PS3.5 8.1.1
        seg.Rows, seg.Columns = self._film.stored_shape
        seg.PixelData = bits + bytes(len(bits) % 2)
        seg.SegmentsOverlap = "YES" if frames.view(np.uint8).sum(0, np.uint8).max() > 1 else "NO"

        directions = text(self._header, "PatientOrientation").upper()
        seg.PatientOrientation = directions if re.fullmatch(r"[APRLHF]{1,3}\\[APRLHF]{1,3}", directions) else ""
        _add_plane(seg, self._header, pixel)
        return self._filed(seg)

    def measurement_report(self, widths: Widths | None, pixel: PixelSize | None) -> Dataset:
        """Without `widths` it holds the verdict alone, so that a reader sees that there is no ratio."""
        form = _report_form(self._kind, widths is not None, pixel.basis if widths and pixel else None)
        spans, scale = (widths.heart, widths.chest) if widths else (), pixel.width_mm if pixel else 1.0
        figures = [round(widths.ratio, 3), *(round(span.width * scale, 1) for span in spans)] if widths else []
        lines = [_stored_line(self._film, span).ravel().tolist() for span in spans]
        texts = [format_number_as_ds(figure) for figure in figures]
        return self._filed(form.filled(self._uids, NumericValue=texts, FloatingPointValue=figures, GraphicData=lines))

    def capture(self, overlay: Picture) -> Dataset:
        """For viewers that show no SEG on a radiograph."""
        study, _, instance = self._uids.values()
        capture = hd.sc.SCImage(
            overlay,
            "RGB",
            8,
            "PATIENT",
            study,
            patient_orientation=("L", "F"),
            transfer_syntax_uid=uid.ExplicitVRLittleEndian,
            **self._kind.new_series(_CAPTURE_SERIES),
        )
        capture.ImageType = ["DERIVED", "SECONDARY", OVERLAY_IMAGE_TYPE]
        capture.ConversionType, capture.BodyPartExamined = "WSD", "CHEST"
        source = _item(ReferencedSOPClassUID=self._kind.sop_class, ReferencedSOPInstanceUID=instance)
        capture.SourceImageSequence = [source]
        return self._filed(capture)

    def _filed(self, derived: Dataset) -> Dataset:
        if "PixelData" in derived:
            derived["PixelData"].VR = "OB"
        copy_identity(self._header, derived)
        return derived


def _own_uid(header: Dataset, keyword: str) -> uid.UID:
    own = str(next(iter(values(header, keyword)), ""))
    return uid.UID(own, config.IGNORE) if own.isascii() and own else uid.generate_uid()


@lru_cache
def _segmentation_form(kind: _Kind, segments: tuple[Segment, ...]) -> Form:
    """Its frames have one pixel, and there is one for each segment in turn."""
    algorithm = hd.AlgorithmIdentificationSequence(
        MANUFACTURER, _ARTIFICIAL_INTELLIGENCE, __version__, parameters={"model_sha256": kind.model}
    )
    seg = hd.seg.Segmentation(
        [kind.source()],
        np.ones((1, 1, 1, len(segments)), bool),
        "BINARY",
        [_describe(number, segment, algorithm) for number, segment in enumerate(segments, 1)],
        omit_empty_frames=False,
        content_description=DISCLAIMER,
        **kind.new_series(_SEG_SERIES),
    )
    for frame in seg.PerFrameFunctionalGroupsSequence:
        frame.PlanePositionSequence = [_item(ImagePositionPatient=[0, 0, 0])]  # as `_add_plane` explains
    return Form(seg)


@lru_cache
def _report_form(kind: _Kind, measured: bool, basis: str | None) -> Form:
    """Without a `basis`, widths are in pixels."""
    sr, source = hd.sr, kind.source()
    if kind.needs_review:
        status = Code("REVIEW", PRIVATE_SCHEME, "Needs review")
    elif kind.by_person:
        status = Code("CHECKED", PRIVATE_SCHEME, "Checked by a person")
    else:
        status = Code("OK", PRIVATE_SCHEME, "Passed automatic checks")
    verdict = sr.QualitativeEvaluation(Code("QC", PRIVATE_SCHEME, "Quality control"), status)
    unit = Code("mm", "UCUM", "millimeter") if basis else Code("{pixels}", "UCUM", "pixels")
    group = sr.MeasurementsAndQualitativeEvaluations(
        sr.TrackingIdentifier(hd.UID(), _RATIO.meaning),
        method=_METHODS[basis] if basis else None,
        measurements=_blank_measurements(source, unit) if measured else None,
        qualitative_evaluations=[verdict, *_persons_work(dict(kind.by_person))],
        source_images=[sr.SourceImageForMeasurementGroup.from_source_image(source)],
    )
    device = sr.DeviceObserverIdentifyingAttributes(_DEVICE_UID, MANUFACTURER)
    observer = sr.ObserverContext(sr.CodedConcept("121007", "DCM", "Device"), device)
    report = sr.MeasurementReport(
        sr.ObservationContext(observer_device_context=observer),
        Code("43468-8", "LN", "XR unspecified body region"),
        [group],
    )
    return Form(sr.ComprehensiveSR([source], report, **kind.new_series(_SR_SERIES)), _MEASURED)


def _blank_measurements(source: Dataset, unit: Code) -> list[hd.sr.Measurement]:
    measurements = [hd.sr.Measurement(_RATIO, 0.0, Code("{ratio}", "UCUM", "ratio"))]
    for part in ("Heart", "Chest"):
        name = Code(f"{part.upper()}_WIDTH", PRIVATE_SCHEME, f"{part} width")
        image = hd.sr.SourceImageForRegion.from_source_image(source)
        line = hd.sr.CoordinatesForMeasurement("POLYLINE", np.zeros((2, 2)), image)
        measurements.append(hd.sr.Measurement(name, 0.0, unit, referenced_coordinates=[line]))
    return measurements


def _persons_work(by_person: Mapping[str, Involvement]) -> list[hd.sr.QualitativeEvaluation]:
    """On the masks that are measured. The SEG tells of the others."""
    done = [(name, by_person[name]) for name in RATIO_OF if name in by_person]
    codes = [Code(f"{name}_{how}".upper(), PRIVATE_SCHEME, f"{name} {how}".capitalize()) for name, how in done]
    return [hd.sr.QualitativeEvaluation(_BY_A_PERSON, code) for code in codes]


def _describe(number: int, segment: Segment, algorithm: hd.AlgorithmIdentificationSequence) -> Any:
    description = hd.seg.SegmentDescription(
        number,
        segment.label,
        _ANATOMY,
        Code(*segment.code),
        _ALGORITHM_TYPES[segment.by_person],
        None if segment.by_person == "drawn" else algorithm,
        display_color=hd.color.CIELabColor.from_rgb(*segment.colour),
    )
    if segment.by_person:
        description.SegmentDescription = f"{segment.by_person.capitalize()} by a person"
    if not segment.label.isascii():  # the film's character set may lack its letters (PS3.5 7.5.3)
        description.SpecificCharacterSet = UTF_8
    return description


def _add_plane(seg: Dataset, header: Dataset, pixel: PixelSize | None) -> None:
    """A radiograph has no place in the patient's space. But OHIF needs an orientation, and dcmqi all of this.

    OHIF compares the orientation with the film's, so one that the film does state is kept.
    """
    cosines = numbers(header, "ImageOrientationPatient")
    if len(cosines) != len(_NOMINAL_PLANE) or not any(cosines):
        cosines = _NOMINAL_PLANE
    shared = seg.SharedFunctionalGroupsSequence[0]
    shared.PlaneOrientationSequence = [_item(ImageOrientationPatient=list(map(format_number_as_ds, cosines)))]
    if pixel:
        spacing = list(map(format_number_as_ds, pixel.spacing))
        shared.PixelMeasuresSequence = [_item(PixelSpacing=spacing, SliceThickness=1)]


def _item(**tags: object) -> Dataset:
    item = Dataset()
    item.update(tags)  # type: ignore[arg-type]
    return item


def _stored_line(film: Film, span: Span) -> np.ndarray:
    """(column, row) of both ends, on the stored grid."""
    rows, columns = film.grey.shape
    ends = np.array([[span.start, span.row + 0.5], [span.end, span.row + 0.5]])
    ends = np.where([film.orientation.flip_columns, film.orientation.flip_rows], (columns, rows) - ends, ends)
    return ends[:, ::-1] if film.orientation.transpose else ends
