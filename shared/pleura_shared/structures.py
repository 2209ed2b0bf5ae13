"""The structures that pleura knows, and the defaults for one that a site makes up."""

import hashlib
import re
from dataclasses import dataclass
from typing import NamedTuple

from pleura_shared.records import fold

PRIVATE_SCHEME = "99PLEURA"


class Concept(NamedTuple):
    """A DICOM code, with its fields in the order of pydicom's `Code`."""

    value: str
    scheme: str
    meaning: str


@dataclass(frozen=True)
class Structure:
    name: str  # its folder of masks, and its column in the table
    code: Concept
    prompts: tuple[str, ...]  # for CLIP; the first is the TVGTANet authors' own, where they have one
    aliases: tuple[str, ...] = ()  # other programs' labels for it, or for one side of it
    alias_codes: tuple[str, ...] = ()  # SNOMED CT
    sides: tuple[Concept, Concept] | None = None  # right and left, if a SEG holds them apart
    parts: int | None = None  # how many connected parts a mask keeps; None keeps them all
    colour: tuple[int, int, int] = (204, 121, 167)  # RGB; all are Okabe and Ito's, for colour-blind eyes
    area: tuple[float, float] = (0.0, 0.6)  # the believable share of a chest film
    min_confidence: float = 0.5  # below it, a person should look
    usual_fit: float = 0.8  # a federated model's Jaccard index, on labels that follow its own convention
    loss_weight: float = 2.0  # in a federation; more for those that few sites label
    pretraining_weight: float = 1.0  # of its loss on phantoms
    default: bool = False  # whether every model draws it unasked
    measured: bool = True  # whether the bundled weights have been scored on real labels of it


_KNOWN = (
    Structure(
        "lungs",
        Concept("39607008", "SCT", "Lung"),
        prompts=("left lung", "lungs", "lung fields"),
        aliases=(
            *("lung", "both lungs", "lung field", "lung fields", "left lung", "right lung", "lung left", "lung right"),
            *("lunge", "lungen", "poumon", "poumons", "pulmón", "pulmon", "pulmones", "polmone", "polmoni", "pulmão"),
        ),
        alias_codes=("74101002", "T-28000"),
        sides=(Concept("3341006", "SCT", "Right lung"), Concept("44029006", "SCT", "Left lung")),
        parts=2,
        colour=(86, 180, 233),
        area=(0.07, 0.7),
        min_confidence=0.87,
        usual_fit=0.9,
        loss_weight=1.0,
        default=True,
    ),
    Structure(
        "heart",
        Concept("80891009", "SCT", "Heart"),
        prompts=("heart", "cardiac silhouette"),
        aliases=("cardiac silhouette", "herz", "cœur", "coeur", "corazón", "corazon", "cuore", "coração"),
        alias_codes=("T-32000",),
        parts=1,
        colour=(230, 159, 0),
        area=(0.015, 0.35),
        min_confidence=0.86,
        default=True,
    ),
    Structure(
        "whole_lungs",
        Concept("39607008", "SCT", "Lung"),
        prompts=("lungs", "lung fields"),
        aliases=("whole lung",),
        parts=2,
        colour=(0, 114, 178),
        area=(0.08, 0.75),
        min_confidence=0.8,
        usual_fit=0.87,
        pretraining_weight=0.7,
        loss_weight=1.0,
    ),
    Structure(
        "mediastinum",
        Concept("72410000", "SCT", "Mediastinum"),
        prompts=("mediastinum", "heart and great vessels"),
        aliases=("cardiomediastinum",),
        alias_codes=("T-D3300",),
        parts=1,
        colour=(213, 94, 0),
        area=(0.02, 0.45),
        min_confidence=0.75,
        pretraining_weight=0.4,
    ),
    Structure(
        "airways",
        Concept("110726009", "SCT", "Trachea and bronchus"),
        prompts=("trachea", "trachea and bronchi"),
        aliases=("airway", "trachea and bronchus", "trachea and bronchi"),
        alias_codes=("T-DD006",),
        parts=1,
        colour=(0, 158, 115),
        area=(0.002, 0.06),
        usual_fit=0.6,
        pretraining_weight=0.3,
    ),
    Structure(
        "clavicles",
        Concept("51299004", "SCT", "Clavicle"),
        prompts=("clavicles", "collar bone"),
        aliases=("clavicle", "left clavicle", "right clavicle", "clavicle left", "clavicle right"),
        alias_codes=("T-12310",),
        parts=2,
        colour=(240, 228, 66),
        area=(0.002, 0.08),
        min_confidence=0.4,
        usual_fit=0.6,
        pretraining_weight=0.12,
        measured=False,
    ),
    Structure(
        "spine",
        Concept("421060004", "SCT", "Spine"),
        prompts=("spine", "vertebral column"),
        aliases=("vertebral column",),
        alias_codes=("T-D04FF",),
        parts=1,
        colour=(255, 255, 255),
        area=(0.02, 0.25),
        pretraining_weight=0.12,
        measured=False,
    ),
)
KNOWN = {one.name: one for one in _KNOWN}
DEFAULT = tuple(one.name for one in _KNOWN if one.default)


def structure(name: str) -> Structure:
    """The entry of that very name, or one that is made up for it.

    >>> structure("heart").parts, structure("aortic_arch").prompts
    (1, ('aortic arch',))
    """
    if name in KNOWN:
        return KNOWN[name]
    value = hashlib.sha256(name.encode()).hexdigest()[:16].upper()  # a code has 16 characters, and a name 63
    return Structure(name, Concept(value, PRIVATE_SCHEME, name), prompts=(name.replace("_", " "),))


def by_label(label: str) -> str | None:
    """The known structure that another program's label means, wholly or in part.

    >>> by_label("Lung_Left"), by_label("Whole lungs"), by_label("Segment_1")
    ('lungs', 'whole_lungs', None)
    """
    return next((one.name for one in _KNOWN if _words(label) in map(_words, (one.name, *one.aliases))), None)


def by_code(value: str) -> str | None:
    """The first known structure that a SNOMED CT code means, wholly or in part."""
    for one in _KNOWN:
        if value in (one.code.value, *one.alias_codes, *(side.value for side in one.sides or ())):
            return one.name
    return None


def _words(label: str) -> list[str]:
    return re.findall(r"[^\W_]+", fold(label))
