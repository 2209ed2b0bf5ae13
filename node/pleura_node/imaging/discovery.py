"""Finding the files in a folder."""

import os
from collections.abc import Callable, Iterator
from itertools import filterfalse
from pathlib import Path

from pleura_shared.errors import PleuraError

_IMAGE_SUFFIXES = (".dcm", ".dicom", ".dic", ".ima", ".png", ".jpg", ".jpeg", ".tif", ".tiff")


def check_folder(path: Path) -> None:
    if not path.is_dir():
        advice = f" Give the one that holds it: {path.absolute().parent}" if path.is_file() else ""
        raise PleuraError(f"{path} is not a folder.{advice}")


def find_files(folder: Path, skip: Callable[[Path], bool] = lambda _: False) -> list[Path]:
    """Every file below `folder`, in order. A folder that cannot be listed is returned as if it were a file."""
    check_folder(folder)

    def walk(path: Path, above: frozenset[Path]) -> Iterator[Path]:
        if not os.path.isdir(path):  # noqa: PTH112 (Path.is_dir raises where access is denied)
            yield path
        elif (real := path.resolve()) not in above:  # a link back up the tree would loop
            try:
                children = sorted(path.iterdir())
            except OSError:
                yield path
                return
            for child in filterfalse(skip, children):
                yield from walk(child, above | {real})

    return list(walk(folder, frozenset()))


def without_suffix(name: str) -> str:
    """Only known suffixes go, for DICOM files are often named by a UID, full of dots."""
    return name.rpartition(".")[0] if name.lower().endswith(_IMAGE_SUFFIXES) else name


def stamp(path: Path) -> str:
    """Changes when the file does, even if its size and its modification time are put back."""
    try:
        status = path.stat()
    except OSError:
        return ""
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
