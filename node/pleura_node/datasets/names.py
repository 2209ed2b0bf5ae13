"""What the names of folders say: which hold a structure's masks, and which are only housekeeping."""

import re
from collections.abc import Collection

from pleura_shared.errors import PleuraError
from pleura_shared.records import check_name, fold
from pleura_shared.structures import KNOWN

# Words for kinds of file and for their versions, and what file managers call a copy or a new folder.
_HOUSEKEEPING = re.compile(
    r"(mask|label|labelmap|annotation|seg|segmentation|roi|gt|truth|groundtruth|target|pred|prediction|output|result"
    r"|overlay|preview|thumb|thumbnail|image|img|film|dicom|dcm|png|jpe?g|tiff?|nifti|nrrd|raw|data|export|pacs|sr"
    r"|doc|note|report|script|log|model|cache|train|training|val|validation|test|corrected|reviewed|checked|done"
    r"|old|new|orig|original|final|draft|fixed|backup|bak|archive|tmp|temp|scratch|trash|unused|rejected|misc|other"
    r"|copy|kopie|copie|copia|cópia|kopia|копия|コピー|副本|복사본|folder|untitled|ordner|dossier|carpeta|cartella)s?"
)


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


def _could_be_anatomy(name: str) -> bool:
    try:
        structure_name(name)
    except PleuraError:
        return False
    return bool(words(name)) and not any(map(_HOUSEKEEPING.fullmatch, words(name)))


def _is_variant(name: str, original: str) -> bool:
    """A copy keeps the original's name, and adds to it in a language that we may not know."""
    return bool(re.match(rf"{re.escape(original)}[\W\d_]", name))
