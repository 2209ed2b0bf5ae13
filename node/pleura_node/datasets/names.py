"""What the names of folders, mask files and segments say about the structure that they hold."""

import re
from collections.abc import Collection, Iterator
from typing import NamedTuple

from pleura_shared.errors import PleuraError
from pleura_shared.records import check_name, fold
from pleura_shared.structures import KNOWN, by_label

# Words for kinds of file and for their versions, and what file managers call a copy or a new folder.
_HOUSEKEEPING = re.compile(
    r"(mask|label|labelmap|annotation|seg|segmentation|roi|gt|truth|groundtruth|target|pred|prediction|output|result"
    r"|overlay|preview|thumb|thumbnail|image|img|film|dicom|dcm|png|jpe?g|tiff?|nifti|nrrd|raw|data|export|pacs|sr"
    r"|doc|note|report|script|log|model|cache|train|training|val|validation|test|corrected|reviewed|checked|done"
    r"|old|new|orig|original|final|draft|fixed|backup|bak|archive|tmp|temp|scratch|trash|unused|rejected|misc|other"
    r"|copy|kopie|copie|copia|cópia|kopia|копия|コピー|副本|복사본|folder|untitled|ordner|dossier|carpeta|cartella)s?"
)
_SIDES = {
    **dict.fromkeys(["right", "r", "rt", "rechts", "rechte", "droit", "derecho", "destro", "direito"], "right"),
    **dict.fromkeys(["left", "l", "lt", "links", "linke", "gauche", "izquierdo", "sinistro", "esquerdo"], "left"),
}
_MASK_WORDS = ("mask", "masks", "label", "labels", "labelmap", "seg", "segmentation", "gt", "annotation")


class Part(NamedTuple):
    """A structure, or one side of it."""

    structure: str
    side: str = ""  # "right" or "left"


def words(name: str) -> list[str]:
    """
    >>> words("leftLung_v2 - Copy")
    ['left', 'lung', 'v', 'copy']
    """
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)
    return re.findall(r"[^\W\d_]+", fold(spaced))


def structure_name(name: str) -> str:
    return check_name(fold(name), "structure")


def structures_named(folders: Collection[str]) -> set[str]:
    """The structures that these folders declare. Only names count, for what a folder holds may be one patient's.

    >>> sorted(structures_named(["Lungs", "lungs - Kopie", "lungs2", "masks", "2024", "ribs", "ribs_jm"]))
    ['lungs', 'ribs']
    """
    plausible = {fold(name) for name in folders if _could_be_anatomy(name)}
    return {
        name for name in plausible if name in KNOWN or not any(_is_variant(name, other) for other in plausible - {name})
    }


def side_named(label: str) -> str:
    sides = {_SIDES[word] for word in words(label) if word in _SIDES}
    return sides.pop() if len(sides) == 1 else ""


def part_named(label: str) -> Part | None:
    """The known structure that a segment's label means.

    >>> part_named("Lt lung"), part_named("HeartMask"), part_named("left heart")
    (Part(structure='lungs', side='left'), Part(structure='heart', side=''), None)
    """
    side = side_named(label)
    name = by_label(" ".join(word for word in words(label) if word not in _SIDES and word not in _MASK_WORDS))
    if name is None or (side and not is_paired(name)):
        return None
    return Part(name, side)


def is_paired(name: str) -> bool:
    return name in KNOWN and KNOWN[name].parts == 2


def same_organ(first: str, second: str) -> bool:
    """Whether two structures differ at most in where their outlines are drawn."""
    return first in KNOWN and second in KNOWN and KNOWN[first].code == KNOWN[second].code


def film_names(mask_name: str, structure: str) -> Iterator[tuple[str, str]]:
    """The films that a mask could be named after, with what tools add taken off; and the side that it names.

    >>> list(film_names("2024/a_left_mask", "lungs"))
    [('2024/a_left_mask', ''), ('2024/a_left', ''), ('2024/a', 'left')]
    """
    own = (structure, *(KNOWN[structure].aliases if structure in KNOWN else ()))
    sides = ("right", "left") if is_paired(structure) else ()
    added = "|".join(map(re.escape, sorted({*_MASK_WORDS, *sides, *(word for name in own for word in words(name))})))
    folder, slash, name = mask_name.rpartition("/")
    yield mask_name, ""
    for pattern in (rf"(?P<kept>.+)[ _.-](?P<word>{added})", rf"(?P<word>{added})[ _.-](?P<kept>.+)"):
        kept, side = name, ""
        while match := re.fullmatch(pattern, kept, re.I):
            kept, side = match["kept"], side or side_named(match["word"])
            yield folder + slash + kept, side


def _could_be_anatomy(name: str) -> bool:
    try:
        structure_name(name)
    except PleuraError:
        return False
    return bool(words(name)) and not any(map(_HOUSEKEEPING.fullmatch, words(name)))


def _is_variant(name: str, original: str) -> bool:
    """A copy keeps the original's name, and adds to it in a language that we may not know."""
    return bool(re.match(rf"{re.escape(original)}[\W\d_]", name))
