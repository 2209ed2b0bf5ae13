"""What a DICOM header says about a film. Tags can reject an image, but cannot prove that it is a chest."""

import re

from pydicom import Dataset, uid
from pydicom.multival import MultiValue

from pleura_node.imaging.film import Orientation, UnusableFile, check_size

_RADIOGRAPHS = {uid.ComputedRadiographyImageStorage, uid.DigitalXRayImageStorageForPresentation}
_CHEST = re.compile("CHEST|THORA[XC](?!IC ?SPINE|OLUMBAR)|TORA[XC]|LUNG|HEART|RIB|CXR|POUMON|PULMO|胸")
_SIDE_VIEWS = {"LL", "RL", "LLO", "RLO", "LAT", "LATERAL", "LAO", "RAO", "LPO", "RPO"}
_LATERAL_CODES = {"399173006", "399198007", "399067008"}  # SNOMED CT: left lateral, right lateral, lateral
_PLACEHOLDER_ID = re.compile(
    r"(anon(ymous|ymi[sz]ed|yme?)?|unknown|none|null|n/?a|no[ _]?id|removed|test|patient|[0x?*_ -]*)", re.I
)


def text(header: Dataset, keyword: str) -> str:
    return str(header.get(keyword) or "").strip()


def values(header: Dataset, keyword: str) -> list:
    """A tag's values as a list, whether it holds none, one or several."""
    value = header.get(keyword)
    if isinstance(value, MultiValue | list):
        return list(value)
    return [] if value in (None, "") else [value]


def check_frontal_chest(header: Dataset) -> None:
    sop_class, modality = uid.UID(text(header, "SOPClassUID")), text(header, "Modality").upper()
    if "PROCESSING" in text(header, "PresentationIntentType") or sop_class == uid.DigitalXRayImageStorageForProcessing:
        raise UnusableFile("detector data (FOR PROCESSING): export the image FOR PRESENTATION")
    if sop_class not in _RADIOGRAPHS and not (
        sop_class == uid.SecondaryCaptureImageStorage and modality in ("CR", "DX")
    ):
        raise UnusableFile(f"not a radiograph: {sop_class.name}, modality {modality or 'not given'}")
    if (part := text(header, "BodyPartExamined").upper()) and not _CHEST.search(part):
        raise UnusableFile(f"not a chest: the body part is {part}")
    if (species := text(header, "PatientSpeciesDescription")) and not re.search("homo|human", species, re.I):
        raise UnusableFile("not a human patient")
    view_codes = {text(item, "CodeValue") for item in header.get("ViewCodeSequence") or ()}
    sideways = {"A", "P"} & set(_directions(header))
    if text(header, "ViewPosition").upper() in _SIDE_VIEWS or view_codes & _LATERAL_CODES or sideways:
        raise UnusableFile("a lateral or oblique view")
    if int(header.get("NumberOfFrames") or 1) != 1:
        raise UnusableFile("it has several frames")
    if "PixelData" not in header:
        raise UnusableFile("it has no pixel data; the file may be cut off")
    check_size(header.Rows, header.Columns)


def orientation(header: Dataset) -> Orientation:
    """PatientOrientation names the patient's direction at the right edge, then the bottom (PS3.3 C.7.6.1.1.1)."""
    directions = _directions(header)
    if len(directions) != 2 or not (set(directions) & {"L", "R"} and set(directions) & {"H", "F"}):
        return Orientation()
    return Orientation(transpose=directions[0] in "HF", flip_rows="H" in directions, flip_columns="R" in directions)


def patient(header: Dataset) -> str | None:
    """None if the ID is absent or a placeholder.

    The issuer is left out: it is often on only some of a patient's films, and splitting one patient in two would
    weaken their guarantee, while joining two only strengthens it.
    """
    identifier = text(header, "PatientID")
    return None if _PLACEHOLDER_ID.fullmatch(identifier) else identifier


def _directions(header: Dataset) -> list[str]:
    return [str(value).strip().upper()[:1] for value in values(header, "PatientOrientation")]
