"""DICOM SEG, and a TID 1500 measurement report, for one film."""

import io
import re
from copy import deepcopy
from typing import Any

import highdicom as hd
import numpy as np
from pydicom import Dataset, config
from pydicom.sr.coding import Code
from pydicom.uid import UID, generate_uid
from pydicom.valuerep import validate_value

from pleura_node.imaging.film import Film, Mask
from pleura_node.imaging.header import text, values
from pleura_node.segmentation.measurement import Span, Widths
from pleura_shared import __version__
from pleura_shared.model.card import DISCLAIMER

_PRIVATE = "99PLEURA"  # no standard scheme has a code for the radiographic cardiothoracic ratio
_ANATOMY = Code("91723000", "SCT", "Anatomical Structure")
_CODES = {
    "right lung": Code("3341006", "SCT", "Right lung"),
    "left lung": Code("44029006", "SCT", "Left lung"),
    "heart": Code("80891009", "SCT", "Heart"),
}
_DEVICE_UID = generate_uid(entropy_srcs=["pleura"])
_ALWAYS = ["PatientID", "PatientName", "PatientBirthDate", "PatientSex", "StudyDate", "StudyTime", "StudyID"]
_ALWAYS += ["AccessionNumber", "ReferringPhysicianName"]
_IF_PRESENT = ["IssuerOfPatientID", "StudyDescription", "LossyImageCompression"]


def source_header(film: Film) -> Dataset:
    """Only what derived objects need, and only where it is valid: highdicom copies malformed values as they are."""
    assert film.header is not None
    header, source = film.header, Dataset()
    source.file_meta, source.SpecificCharacterSet = header.file_meta, "ISO_IR 192"
    source.SOPClassUID, source.Modality = header.SOPClassUID, text(header, "Modality") or "CR"
    source.Rows, source.Columns = film.stored_shape
    for keyword in ("StudyInstanceUID", "SeriesInstanceUID", "SOPInstanceUID"):
        setattr(source, keyword, UID(text(header, keyword), config.IGNORE) or generate_uid())
    for keyword in _ALWAYS + [keyword for keyword in _IF_PRESENT if text(header, keyword)]:
        setattr(source, keyword, _valid_value(header, keyword))
    return source


def segmentation(film: Film, source: Dataset, segments: dict[str, Mask], doubts: list[str]) -> hd.seg.Segmentation:
    """`segments` are upright."""
    algorithm = hd.AlgorithmIdentificationSequence(
        "pleura", Code("123110", "DCM", "Artificial Intelligence"), __version__
    )
    descriptions = [
        hd.seg.SegmentDescription(
            number,
            name.capitalize(),
            _ANATOMY,
            _CODES.get(name) or Code(name[:16], _PRIVATE, name),
            "AUTOMATIC",
            algorithm,
        )
        for number, name in enumerate(segments, 1)
    ]
    # highdicom would spend longer checking full-size frames than the network spent on the film. So it describes
    # frames of one pixel, and the real ones take their place.
    dot = deepcopy(source)
    dot.Rows = dot.Columns = 1
    seg = hd.seg.Segmentation(
        [dot],
        np.ones((1, 1, 1, len(segments)), bool),
        "BINARY",
        descriptions,
        omit_empty_frames=False,
        content_description=DISCLAIMER,
        **_new_series(9001, doubts),
    )
    frames = np.stack([film.orientation.stored(mask) for mask in segments.values()])
    bits = np.packbits(frames, bitorder="little").tobytes()
    seg.Rows, seg.Columns, seg.PixelData = source.Rows, source.Columns, bits + bytes(len(bits) % 2)
    seg.SegmentsOverlap = "YES" if np.count_nonzero(frames) > np.count_nonzero(frames.any(0)) else "NO"
    assert film.header is not None
    seg.PatientOrientation = values(film.header, "PatientOrientation")
    return seg


def measurement_report(
    film: Film, source: Dataset, widths: Widths | None, spacing_mm: float | None, doubts: list[str]
) -> Dataset:
    """Without `widths` it holds the verdict alone, so that a reader sees that there is no ratio."""
    sr = hd.sr
    status = Code("REVIEW", _PRIVATE, "Needs review") if doubts else Code("OK", _PRIVATE, "Passed automatic checks")
    group = sr.MeasurementsAndQualitativeEvaluations(
        sr.TrackingIdentifier(hd.UID(), "Cardiothoracic ratio"),
        measurements=_measurements(film, source, widths, spacing_mm) if widths else None,
        qualitative_evaluations=[sr.QualitativeEvaluation(Code("QC", _PRIVATE, "Quality control"), status)],
        source_images=[sr.SourceImageForMeasurementGroup.from_source_image(source)],
    )
    device = sr.ObserverContext(
        sr.CodedConcept("121007", "DCM", "Device"), sr.DeviceObserverIdentifyingAttributes(_DEVICE_UID, "pleura")
    )
    report = sr.MeasurementReport(
        sr.ObservationContext(observer_device_context=device),
        Code("43468-8", "LN", "XR unspecified body region"),
        [group],
    )
    return sr.ComprehensiveSR([source], report, **_new_series(9002, doubts))


def to_bytes(dataset: Dataset) -> bytes:
    dataset.save_as(buffer := io.BytesIO(), enforce_file_format=True)
    return buffer.getvalue()


def _measurements(film: Film, source: Dataset, widths: Widths, spacing_mm: float | None) -> list[hd.sr.Measurement]:
    ratio = Code("CTR", _PRIVATE, "Cardiothoracic ratio")
    measurements = [hd.sr.Measurement(ratio, round(widths.ratio, 3), Code("{ratio}", "UCUM", "ratio"))]
    unit = Code("mm", "UCUM", "millimeter") if spacing_mm else Code("{pixels}", "UCUM", "pixels")
    for part, span in (("Heart", widths.heart), ("Chest", widths.chest)):
        image = hd.sr.SourceImageForRegion.from_source_image(source)
        line = hd.sr.CoordinatesForMeasurement("POLYLINE", _stored_line(film, span), image)
        name, width = Code(f"{part.upper()}_WIDTH", _PRIVATE, f"{part} width"), span.width * (spacing_mm or 1)
        measurements.append(hd.sr.Measurement(name, round(width, 1), unit, referenced_coordinates=[line]))
    return measurements


def _new_series(number: int, doubts: list[str]) -> dict[str, Any]:
    return {
        "series_instance_uid": hd.UID(),
        "series_number": number,
        "series_description": f"pleura{', NEEDS REVIEW' * bool(doubts)}. {DISCLAIMER}",  # a PACS lists this
        "sop_instance_uid": hd.UID(),
        "instance_number": 1,
        "manufacturer": "pleura",
        "manufacturer_model_name": "pleura",
        "software_versions": __version__,
        "device_serial_number": "none",
        "specific_character_set": "ISO_IR 192",
    }


def _valid_value(header: Dataset, keyword: str) -> str:
    value = text(header, keyword)
    if keyword.endswith(("Date", "Time")):
        value = re.sub("[.-]" if keyword.endswith("Date") else ":", "", value)  # the spelling before DICOM 3
    if keyword == "PatientSex" and value not in ("M", "F", "O"):
        return ""
    try:
        if value:
            validate_value(header[keyword].VR, value, config.RAISE)
    except ValueError:
        return ""
    return value


def _stored_line(film: Film, span: Span) -> np.ndarray:
    """(column, row) of both ends, on the stored grid."""
    rows, columns = film.grey.shape
    ends = np.array([[span.start, span.row + 0.5], [span.end, span.row + 0.5]])
    ends = np.where([film.orientation.flip_columns, film.orientation.flip_rows], (columns, rows) - ends, ends)
    return ends[:, ::-1] if film.orientation.transpose else ends
