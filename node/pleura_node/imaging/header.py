"""What a DICOM header says about a film. A tag that cannot be understood proves nothing, and any tag may be wrong."""

import math
import re

from pydicom import Dataset, config, uid
from pydicom.multival import MultiValue
from pydicom.sequence import Sequence

from pleura_node.imaging.faults import DamagedFile
from pleura_node.imaging.film import Orientation, UnusableFile, check_size

MANUFACTURER, OVERLAY_IMAGE_TYPE = "pleura", "PLEURA_OVERLAY"  # the marks of our own objects
RADIOGRAPH_CLASSES = (uid.ComputedRadiographyImageStorage, uid.DigitalXRayImageStorageForPresentation)
_CAPTURE_CLASSES = (
    uid.SecondaryCaptureImageStorage,
    uid.MultiFrameGrayscaleByteSecondaryCaptureImageStorage,
    uid.MultiFrameGrayscaleWordSecondaryCaptureImageStorage,
)
_OTHER_MODALITIES = re.compile("CT|MR|US|NM|PT|MG|XA|RF|IO|PX|ES|XC|GM|SM|OP|OCT|BMD|ECG|DOC|SR|SEG|RTIMAGE")
_CHEST = re.compile("CHEST|THORA[XC](?!IC ?SPINE|OLUMBAR)|T.?RA[XC]E?\\b|LUNG|HEART|RIB|CXR|POUMON|PULMO|胸(?!椎)")
_OTHER_PARTS = re.compile(
    "SPINE|ABDOMEN|PELVIS|EXTREMITY|SKULL|(?<![A-Z])("
    "HEAD|BRAIN|FACE|ORBIT|SINUS|JAW|MANDIBLE|MAXILLA|TMJ|NECK|BREAST|KUB|SACRUM|COCCYX|SHOULDER|CLAVICLE|SCAPULA|"
    "HUMERUS|(FORE|UPPER)?ARM|ELBOW|WRIST|HAND|FINGER|THUMB|HIP|FEMUR|THIGH|KNEE|PATELLA|TIBIA|(LOWER)?LEG|ANKLE|"
    "CALCANEUS|FOOT|TOE)S?(?![A-Z])"
)
_ANIMALS = re.compile(
    r"\b(CANI(S|NE)|DOG|FELI(S|NE)|CAT|EQU(US|INE)|HORSE|BOS|BOVINE|SUS|PORCINE|PIG|OVI(S|NE)|SHEEP|CAPRA|GOAT|"
    r"ORYCTOLAGUS|RABBIT|MUS|MOUSE|RATTUS|RAT|MACACA|AVIAN|BIRD)\b"
)
_SIDE_VIEWS = re.compile(r"LL|RL|[LR][LAP]O|((LEFT|RIGHT|L|R)[ _]?)?LAT(ERAL)?|OBL(IQUE)?")
# The lateral and oblique views of CID 4010: each SNOMED CT code, and the SRT code that older films have for it.
SIDE_VIEW_CODES = {
    "399067008": "R-102CD",  # lateral
    "399173006": "R-10236",  # left lateral
    "399198007": "R-10232",  # right lateral
    "399352003": "R-10228",  # lateral-medial
    "399260004": "R-10224",  # medial-lateral
    "399182000": "R-102C1",  # oblique
    "260427002": "R-40783",  # lateral oblique
    "399184004": "R-10238",  # left oblique
    "399236003": "R-10234",  # right oblique
    "399135007": "R-10220",  # left anterior oblique
    "399356000": "R-40985",  # right anterior oblique
    "399006002": "R-10212",  # left posterior oblique
    "399038007": "R-10210",  # right posterior oblique
}
_PLACEHOLDER_ID = re.compile(
    r"(anon(ymous|ymi[sz]ed|yme?)?|unknown|none|null|n/?a|no[ _]?id|removed|test|patient|[0x?*_ -]*)", re.I
)


def values(header: Dataset, keyword: str) -> list:
    """A tag's values or items as a list, whether it holds none, one or several. One that is damaged holds none."""
    try:
        value = header.get(keyword)
    except MemoryError:
        raise
    except Exception:  # pydicom parses a value when it is first used, and raises all kinds
        return []
    if isinstance(value, MultiValue | Sequence | list):
        return list(value)
    return [] if value in (None, "") else [value]


def items(header: Dataset, keyword: str) -> list[Dataset]:
    return [item for item in values(header, keyword) if isinstance(item, Dataset)]


def text(header: Dataset, keyword: str) -> str:
    return "\\".join(map(str, values(header, keyword))).strip()


def numbers(header: Dataset, keyword: str) -> list[float]:
    """Empty unless every value is a number. A writer that follows its locale uses a decimal comma."""
    try:
        found = [float(str(value).replace(",", ".")) for value in values(header, keyword)]
    except ValueError:
        return []
    return found if all(map(math.isfinite, found)) else []


def number(header: Dataset, keyword: str) -> float | None:
    return next(iter(numbers(header, keyword)), None)


def check_radiograph(header: Dataset) -> None:
    """Refuses what the image could not put right: another kind of object, or what would pass for a chest film."""
    _check_kind(header)
    if _ANIMALS.search(text(header, "PatientSpeciesDescription").upper()):
        raise UnusableFile("not a human patient")
    if _names_side_view(header) and _faces_sideways(header):
        raise UnusableFile("a lateral or oblique view")
    if (number(header, "NumberOfFrames") or 1) > 1:
        raise UnusableFile("it has several frames")
    rows, columns = number(header, "Rows"), number(header, "Columns")
    if rows is None or columns is None:
        raise DamagedFile("a damaged or cut-off DICOM file")
    check_size(int(rows), int(columns))


def doubts(header: Dataset) -> tuple[str, ...]:
    """The tags that speak against a frontal chest. The image decides, and if it shows one, a person should look."""
    found = []
    part = text(header, "BodyPartExamined").upper()
    if _OTHER_PARTS.search(part) and not _CHEST.search(part):
        found.append("its header names another body part")
    if _names_side_view(header) or _faces_sideways(header):
        found.append("its header names a lateral or oblique view")
    if text(header, "AnatomicalOrientationType").upper() == "QUADRUPED" or text(header, "PatientBreedDescription"):
        found.append("its header describes an animal")
    return tuple(found)


def claims_a_radiograph(header: Dataset) -> bool:
    """A capture of modality OT, or of none, may be of anything."""
    modality = text(header, "Modality").upper()
    return text(header, "SOPClassUID") in RADIOGRAPH_CLASSES or modality in ("CR", "DX", "DR", "RG")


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
    identifier = str(header.get("PatientID") or "").strip()  # one that is damaged raises, and is not "unknown"
    return None if _PLACEHOLDER_ID.fullmatch(identifier) else identifier


def _check_kind(header: Dataset) -> None:
    sop_class = uid.UID(text(header, "SOPClassUID"), config.IGNORE)
    if "PROCESSING" in text(header, "PresentationIntentType") or sop_class == uid.DigitalXRayImageStorageForProcessing:
        raise UnusableFile("detector data (FOR PROCESSING): export the image FOR PRESENTATION")
    if sop_class in RADIOGRAPH_CLASSES:
        return
    if sop_class.type == "SOP Class" and sop_class not in _CAPTURE_CLASSES:  # the standard's, so its name is too
        raise UnusableFile(f"not a radiograph: {sop_class.name}")
    if text(header, "Manufacturer") == MANUFACTURER or OVERLAY_IMAGE_TYPE in values(header, "ImageType"):
        raise UnusableFile("an overlay that pleura drew, not a radiograph")
    if _OTHER_MODALITIES.fullmatch(modality := text(header, "Modality").upper()):
        raise UnusableFile(f"not a radiograph: its modality is {modality}")


def _names_side_view(header: Dataset) -> bool:
    codes = {text(item, "CodeValue") for item in items(header, "ViewCodeSequence")}
    coded = codes & {*SIDE_VIEW_CODES, *SIDE_VIEW_CODES.values()}
    return bool(coded or _SIDE_VIEWS.fullmatch(text(header, "ViewPosition").upper()))


def _faces_sideways(header: Dataset) -> bool:
    directions = _directions(header)
    return len(directions) == 2 and bool({"A", "P"} & set(directions))


def _directions(header: Dataset) -> list[str]:
    return [str(value).strip().upper()[:1] for value in values(header, "PatientOrientation")]
