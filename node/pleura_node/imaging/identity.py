"""Whose film it is. A PACS files an object by these values, so those derived from a film carry its very bytes."""

import re

from pydicom import Dataset
from pydicom.charset import convert_encodings, default_encoding
from pydicom.datadict import dictionary_VR
from pydicom.dataelem import DataElement, RawDataElement
from pydicom.filebase import DicomBytesIO
from pydicom.filewriter import write_data_element
from pydicom.tag import Tag

from pleura_node.imaging.header import text, values

UTF_8 = "ISO_IR 192"
UIDS = ("StudyInstanceUID", "SeriesInstanceUID", "SOPInstanceUID")
REQUIRED = (
    *("PatientID", "PatientName", "PatientBirthDate", "PatientSex"),
    *("StudyDate", "StudyTime", "StudyID", "AccessionNumber", "ReferringPhysicianName"),
)
_OPTIONAL = ("IssuerOfPatientID", "StudyDescription")
_OLD_SEPARATORS = {"DA": rb"[.-]", "TM": rb":"}  # the spelling before DICOM 3
_IMPLICIT_HEADER_BYTES = 8


def identity(header: Dataset) -> dict[str, bytes]:
    """By keyword, in the film's own character set, and however long. Empty values are left out."""
    character_set = _character_set(header)
    found = {keyword: _encoded(header, keyword, character_set) for keyword in (*REQUIRED, *_OPTIONAL)}
    return {keyword: value for keyword, value in found.items() if value}


def copy_identity(header: Dataset, derived: Dataset) -> None:
    """`derived` is to be saved as explicit VR little endian."""
    character_set = _character_set(header)
    derived.pop("SpecificCharacterSet", None)
    if character_set:
        derived.SpecificCharacterSet = character_set
    # pydicom writes a raw value untouched, as long as it holds that the encoding is the one that it was read in.
    derived.set_original_encoding(False, True, convert_encodings(character_set) if character_set else default_encoding)
    for keyword, value in identity(header).items():
        padded = value + b" " * (len(value) % 2)
        derived[keyword] = RawDataElement(Tag(keyword), dictionary_VR(keyword), len(padded), padded, 0, False, True)


def _character_set(header: Dataset) -> list[str]:
    if declared := values(header, "SpecificCharacterSet"):
        return declared
    # Undeclared bytes pass through Latin-1 unchanged. Only text that was set in memory can lie beyond it.
    elements = [header.get_item(keyword) for keyword in (*REQUIRED, *_OPTIONAL)]
    parsed = "".join(str(element.value) for element in elements if isinstance(element, DataElement))
    return [UTF_8] if max(parsed, default="") > "\xff" else []


def _encoded(header: Dataset, keyword: str, character_set: list[str]) -> bytes:
    element, vr = header.get_item(keyword), dictionary_VR(keyword)
    if element is None:
        return b""
    if element.VR not in (vr, "UN", None):  # a number, or damage
        value = text(header, keyword).encode("ascii", "ignore")
    elif isinstance(element, RawDataElement):
        value = element.value or b""
    else:
        buffer = DicomBytesIO()
        buffer.is_implicit_VR = buffer.is_little_endian = True
        write_data_element(buffer, element, character_set)
        value = buffer.getvalue()[_IMPLICIT_HEADER_BYTES:]
    if vr in _OLD_SEPARATORS:
        value = re.sub(_OLD_SEPARATORS[vr], b"", value)
    return value.rstrip(b" \0")
