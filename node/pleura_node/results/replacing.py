"""Making room for a film's new outputs. Only a file that is provably as pleura wrote it is ever deleted."""

from collections.abc import Iterable
from pathlib import Path

import cv2
import numpy as np

from pleura_node.imaging.film import Mask
from pleura_node.outputs import EARLIER, make_folders
from pleura_node.results.receipts import Receipt, checksum
from pleura_shared.identity import digest


def clear(out: Path, earlier: Receipt | None, wanted: Iterable[str] = (), *, keep: bool = False) -> list[str]:
    """Takes away the film's `earlier` outputs, and whatever else lies at the `wanted` paths.

    Returns those that a person corrected, which stay. With `keep`, the others are set aside, and none is deleted.
    """
    own = {*earlier.row.outputs.values(), *earlier.corrected} if earlier else set()
    corrected = []
    for name in sorted({*own, *wanted}):
        path = out / name
        if not (path.is_file() and _is_inside(name)):
            continue
        content = path.read_bytes()
        as_written = earlier is not None and earlier.written.get(name) == checksum(content)
        if not content or (as_written and not keep):  # a file that had not reached the disk at a power cut is empty
            path.unlink()
        elif earlier and name in own and not as_written and _was_corrected(earlier, name, content):
            corrected.append(name)
        else:
            set_aside(out, name)
    return corrected


def set_aside(root: Path, name: str, folder: str = EARLIER) -> None:
    """Moves a file into `folder`, under a name that only the same content could have."""
    path, aside = root / name, root / folder / name
    make_folders(aside.parent)
    path.replace(aside.with_stem(f"{aside.stem}-{digest(path.read_bytes())[:8]}"))


def _is_inside(name: str) -> bool:
    """A receipt may have been copied in from elsewhere."""
    return not Path(name).is_absolute() and ".." not in Path(name).parts


def _was_corrected(receipt: Receipt, name: str, content: bytes) -> bool:
    if name in receipt.written or name in receipt.corrected:
        return True
    # The first release kept no checksums. But no editor would save a mask as the very bytes that we would.
    if not name.endswith(".png"):
        return False
    pixels = cv2.imdecode(np.frombuffer(content, np.uint8), cv2.IMREAD_GRAYSCALE)
    return pixels is not None and as_the_first_release_wrote(pixels > 0) != content


def as_the_first_release_wrote(mask: Mask) -> bytes:
    unfiltered = [cv2.IMWRITE_PNG_FILTER, cv2.IMWRITE_PNG_FILTER_NONE]
    return cv2.imencode(".png", mask.view("u1") * 255, unfiltered)[1].tobytes()
