"""DICOM SEG, a TID 1500 measurement report and a Secondary Capture, for one film."""

import io
import re
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import dataclass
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


@dataclass(frozen=True)
class Segment:
    label: str
    code: Concept
    colour: tuple[int, int, int]
    mask: Mask  # upright
    by_person: Involvement | None = None


class DerivedObjects:
    """Each joins the film's study as a series of its own. `model` is the digest of the model's file."""

    def __init__(self, film: Film, model: str, needs_review: bool, by_person: Mapping[str, Involvement]) -> None:
        assert film.header is not None
        self._film, self._header = film, film.header
        self._model, self._needs_review, self._by_person = model, needs_review, by_person
        self._source = _stand_in(film.header)
        self._source.Rows, self._source.Columns = film.stored_shape

    def segmentation(self, segments: list[Segment], pixel: PixelSize | None) -> Dataset:
        algorithm = hd.AlgorithmIdentificationSequence(
            MANUFACTURER, _ARTIFICIAL_INTELLIGENCE, __version__, parameters={"model_sha256": self._model}
        )
        descriptions = [_describe(number, segment, algorithm) for number, segment in enumerate(segments, 1)]
        # highdicom would spend longer checking full-size frames than the network spent on the film. So it describes
        # frames of one pixel, one for each segment in turn, and the real ones take their place (PS3.5 8.1.1).
        dot = deepcopy(self._source)
        dot.Rows = dot.Columns = 1
        seg = hd.seg.Segmentation(
            [dot],
            np.ones((1, 1, 1, len(segments)), bool),
            "BINARY",
            descriptions,
            omit_empty_frames=False,
            content_description=DISCLAIMER,
            **self._new_series(_SEG_SERIES),
        )
        frames = np.stack([self._film.orientation.stored(segment.mask) for segment in segments])
        bits = np.packbits(frames, bitorder="little").tobytes()
        seg.Rows, seg.Columns = self._film.stored_shape
        seg.PixelData = bits + bytes(len(bits) % 2)
        seg.SegmentsOverlap = "YES" if np.count_nonzero(frames) > np.count_nonzero(frames.any(0)) else "NO"

        directions = text(self._header, "PatientOrientation").upper()
        seg.PatientOrientation = directions if re.fullmatch(r"[APRLHF]{1,3}\\[APRLHF]{1,3}", directions) else ""
        _add_plane(seg, self._header, pixel)
        return self._filed(seg)

    def measurement_report(self, widths: Widths | None, pixel: PixelSize | None) -> Dataset:
        """Without `widths` it holds the verdict alone, so that a reader sees that there is no ratio."""
        sr = hd.sr
        if self._needs_review:
            status = Code("REVIEW", PRIVATE_SCHEME, "Needs review")
        elif self._by_person:
            status = Code("CHECKED", PRIVATE_SCHEME, "Checked by a person")
        else:
            status = Code("OK", PRIVATE_SCHEME, "Passed automatic checks")
        verdict = sr.QualitativeEvaluation(Code("QC", PRIVATE_SCHEME, "Quality control"), status)
        group = sr.MeasurementsAndQualitativeEvaluations(
            sr.TrackingIdentifier(hd.UID(), _RATIO.meaning),
            method=_METHODS[pixel.basis] if widths and pixel else None,
            measurements=self._measurements(widths, pixel) if widths else None,
            qualitative_evaluations=[verdict, *self._persons_work()],
            source_images=[sr.SourceImageForMeasurementGroup.from_source_image(self._source)],
        )
        device = sr.DeviceObserverIdentifyingAttributes(_DEVICE_UID, MANUFACTURER)
        observer = sr.ObserverContext(sr.CodedConcept("121007", "DCM", "Device"), device)
        report = sr.MeasurementReport(
            sr.ObservationContext(observer_device_context=observer),
            Code("43468-8", "LN", "XR unspecified body region"),
            [group],
        )
        return self._filed(sr.ComprehensiveSR([self._source], report, **self._new_series(_SR_SERIES)))

    def capture(self, overlay: Picture) -> Dataset:
        """For viewers that show no SEG on a radiograph."""
        capture = hd.sc.SCImage(
            overlay,
            "RGB",
            8,
            "PATIENT",
            self._source.StudyInstanceUID,
            patient_orientation=("L", "F"),
            transfer_syntax_uid=uid.ExplicitVRLittleEndian,
            **self._new_series(_CAPTURE_SERIES),
        )
        capture.ImageType = ["DERIVED", "SECONDARY", OVERLAY_IMAGE_TYPE]
        capture.ConversionType, capture.BodyPartExamined = "WSD", "CHEST"
        capture.SourceImageSequence = [
            _item(ReferencedSOPClassUID=self._source.SOPClassUID, ReferencedSOPInstanceUID=self._source.SOPInstanceUID)
        ]
        return self._filed(capture)

    def _measurements(self, widths: Widths, pixel: PixelSize | None) -> list[hd.sr.Measurement]:
        measurements = [hd.sr.Measurement(_RATIO, round(widths.ratio, 3), Code("{ratio}", "UCUM", "ratio"))]
        if pixel:
            unit, scale = Code("mm", "UCUM", "millimeter"), pixel.width_mm
        else:
            unit, scale = Code("{pixels}", "UCUM", "pixels"), 1.0
        for part, span in (("Heart", widths.heart), ("Chest", widths.chest)):
            name = Code(f"{part.upper()}_WIDTH", PRIVATE_SCHEME, f"{part} width")
            image = hd.sr.SourceImageForRegion.from_source_image(self._source)
            line = hd.sr.CoordinatesForMeasurement("POLYLINE", _stored_line(self._film, span), image)
            width = round(span.width * scale, 1)
            measurements.append(hd.sr.Measurement(name, width, unit, referenced_coordinates=[line]))
        return measurements

    def _persons_work(self) -> list[hd.sr.QualitativeEvaluation]:
        """On the masks that are measured. The SEG tells of the others."""
        done = [(name, self._by_person[name]) for name in RATIO_OF if name in self._by_person]
        codes = [Code(f"{name}_{how}".upper(), PRIVATE_SCHEME, f"{name} {how}".capitalize()) for name, how in done]
        return [hd.sr.QualitativeEvaluation(_BY_A_PERSON, code) for code in codes]

    def _new_series(self, number: int) -> dict[str, Any]:
        title = "pleura and a person" if self._by_person else "pleura"
        if self._needs_review:
            title = "pleura, NEEDS REVIEW"
        return {
            "series_instance_uid": hd.UID(),
            "series_number": number,
            "series_description": f"{title}. {DISCLAIMER}",  # a PACS lists this
            "sop_instance_uid": hd.UID(),
            "instance_number": 1,
            "manufacturer": MANUFACTURER,
            "manufacturer_model_name": MANUFACTURER,
            "software_versions": [__version__, self._model],
            "device_serial_number": "none",
        }

    def _filed(self, derived: Dataset) -> Dataset:
        if "PixelData" in derived:
            derived["PixelData"].VR = "OB"
        copy_identity(self._header, derived)
        return derived


def to_bytes(dataset: Dataset) -> bytes:
    dataset.save_as(buffer := io.BytesIO(), enforce_file_format=True)
    return buffer.getvalue()


def _stand_in(header: Dataset) -> Dataset:
    """What highdicom needs of a film. It is shown no names or IDs, for it would refuse, re-encode or log odd ones."""
    source = Dataset()
    source.file_meta = FileMetaDataset()
    source.file_meta.TransferSyntaxUID = header.file_meta.TransferSyntaxUID
    sop_class, modality = text(header, "SOPClassUID"), text(header, "Modality")
    source.SOPClassUID = sop_class if sop_class in RADIOGRAPH_CLASSES else uid.SecondaryCaptureImageStorage
    source.Modality = modality if modality in ("CR", "DX") else "OT"
    for keyword in UIDS:
        own = str(next(iter(values(header, keyword)), ""))
        setattr(source, keyword, uid.UID(own, config.IGNORE) if own.isascii() and own else uid.generate_uid())
    for keyword in REQUIRED:
        setattr(source, keyword, "")
    if text(header, "LossyImageCompression") == "01":
        source.LossyImageCompression = "01"
    return source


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
    for frame in seg.PerFrameFunctionalGroupsSequence:
        frame.PlanePositionSequence = [_item(ImagePositionPatient=[0, 0, 0])]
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
