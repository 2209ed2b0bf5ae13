"""Finding and reading films: DICOM, PNG or JPEG, whatever a file is called."""

import os
import warnings
from collections.abc import Callable, Iterator
from itertools import filterfalse
from pathlib import Path

import numpy as np
from PIL import Image
from pydicom import Dataset

from pleura_node.imaging import decoding, header
from pleura_node.imaging.film import GREY, MOST_PIXELS, Film, Orientation, UnusableFile, View, check_size
from pleura_node.imaging.greyscale import grey_levels
from pleura_shared.errors import PleuraError

_IMAGE_SUFFIXES = (".dcm", ".dicom", ".dic", ".ima", ".png", ".jpg", ".jpeg")
_PICTURE_SIGNATURES = (b"\x89PNG", b"\xff\xd8\xff")
_EXIF_ORIENTATION = 0x0112
_EXIF_TURNS = {
    2: Orientation(flip_columns=True),
    3: Orientation(flip_rows=True, flip_columns=True),
    4: Orientation(flip_rows=True),
    5: Orientation(transpose=True),
    6: Orientation(transpose=True, flip_columns=True),
    7: Orientation(transpose=True, flip_rows=True, flip_columns=True),
    8: Orientation(transpose=True, flip_rows=True),
}

Image.MAX_IMAGE_PIXELS = MOST_PIXELS
warnings.filterwarnings("ignore", module="pydicom|highdicom")  # their warnings quote header values, such as names


def find_files(folder: Path, skip: Callable[[Path], bool] = lambda _: False) -> list[Path]:
    """Every file below `folder`, in order. A folder that cannot be listed is returned as if it were a file."""
    if not folder.is_dir():
        raise PleuraError(f"{folder} is not a folder.")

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


def read_film(path: Path, view: View = GREY) -> Film:
    """Raises `UnusableFile`, with the reason, for anything but a readable frontal chest."""
    try:
        if not path.is_file():
            raise UnusableFile("not a file that can be read: a locked folder, a broken link or a device")
        with path.open("rb") as file:
            start = file.read(132)
        if not start:
            raise UnusableFile("an empty file")
        if decoding.is_dicom(start):
            return _read_dicom(path)
        if start.startswith(_PICTURE_SIGNATURES):
            return _read_picture(path, view.colour)
        raise UnusableFile("not a DICOM, PNG or JPEG file")
    except UnusableFile:
        raise
    except PermissionError as error:
        raise UnusableFile("no permission to read it") from error
    except Exception as error:  # decoders raise all kinds, and their text may quote the header
        raise UnusableFile(f"damaged or cut off, and could not be decoded ({type(error).__name__})") from error


def _read_dicom(path: Path) -> Film:
    dataset = decoding.read_dataset(path)
    header.check_frontal_chest(dataset)
    grey, notes = grey_levels(decoding.stored_values(dataset), dataset)
    del dataset.PixelData
    orientation = header.orientation(dataset)
    if orientation != Orientation():
        notes.append("turned or mirrored upright, as its PatientOrientation says")
    return Film(orientation.upright(grey), orientation, dataset, tuple(notes))


def _read_picture(path: Path, colour: bool) -> Film:
    with Image.open(path, formats=("PNG", "JPEG")) as picture:
        check_size(picture.height, picture.width)
        orientation = _EXIF_TURNS.get(picture.getexif().get(_EXIF_ORIENTATION, 1), Orientation())
        pixels = np.asarray(picture if picture.mode in ("L", "I", "I;16") else picture.convert("RGB"))
    if pixels.ndim == 3 and colour:
        rgb = np.stack([orientation.upright(pixels[..., channel]) for channel in range(3)]) / np.float32(255)
        return Film(rgb.mean(0), orientation, rgb=rgb)
    if pixels.ndim == 3:
        pixels = decoding.one_channel(pixels)
    window = Dataset()
    if pixels.dtype == np.uint8:  # 16-bit pictures seldom fill their range, so they get percentiles
        window.WindowCenter, window.WindowWidth = 128, 256
    return Film(orientation.upright(grey_levels(pixels, window)[0]), orientation)
