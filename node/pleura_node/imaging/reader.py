"""Reading a film: a DICOM, PNG or JPEG file, whatever it is called, or a dataset or array in memory."""

import warnings
from copy import deepcopy
from pathlib import Path

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image
from pydicom import Dataset

from pleura_node.imaging import decoding, header
from pleura_node.imaging.film import GREY, MAX_PIXELS, Film, InputFormat, Orientation, UnusableFile, check_size
from pleura_node.imaging.greyscale import grey_levels

Source = Path | Dataset | NDArray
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

Image.MAX_IMAGE_PIXELS = MAX_PIXELS
warnings.filterwarnings("ignore", module="pydicom|highdicom")  # their warnings quote header values, such as names


def read_film(source: Source, input_format: InputFormat = GREY, detail: int | None = None) -> Film:
    """Raises `UnusableFile`, with the reason, for anything but a readable frontal chest.

    A caller that will look at no more than `detail` pixels a side may say so, which makes some files quicker to read.
    """
    try:
        if isinstance(source, Dataset):
            return _from_dataset(decoding.completed(deepcopy(source)), detail)
        if isinstance(source, np.ndarray):
            return _from_array(source, Orientation(), input_format.colour)
        return _from_file(source, input_format, detail)
    except UnusableFile:
        raise
    except Image.DecompressionBombError as error:
        raise UnusableFile(f"its size is over the limit of {MAX_PIXELS // 10**6} million pixels") from error
    except PermissionError as error:
        raise UnusableFile("no permission to read it") from error
    except Exception as error:  # decoders raise all kinds, and their text may quote the header
        raise UnusableFile(f"damaged or cut off, and could not be decoded ({type(error).__name__})") from error


def _from_file(path: Path, input_format: InputFormat, detail: int | None) -> Film:
    if not path.is_file():
        raise UnusableFile("not a file that can be read: it is missing, or a locked folder, a broken link or a device")
    with path.open("rb") as file:
        start = file.read(132)
    if not start:
        raise UnusableFile("an empty file")
    if decoding.is_dicom(start):
        return _from_dataset(decoding.read_dataset(path), detail)
    if not start.startswith(_PICTURE_SIGNATURES):
        raise UnusableFile("not a DICOM, PNG or JPEG file")
    with Image.open(path, formats=("PNG", "JPEG")) as picture:
        check_size(picture.height, picture.width)
        orientation = _EXIF_TURNS.get(picture.getexif().get(_EXIF_ORIENTATION, 1), Orientation())
        pixels = np.asarray(picture if picture.mode in ("L", "I", "I;16") else picture.convert("RGB"))
    return _from_array(pixels, orientation, input_format.colour)


def _from_dataset(dataset: Dataset, detail: int | None) -> Film:
    header.check_frontal_chest(dataset)
    grey, notes = grey_levels(decoding.stored_values(dataset, detail), dataset)
    del dataset.PixelData
    orientation = header.orientation(dataset)
    if orientation != Orientation():
        notes.append("turned or mirrored upright, as its PatientOrientation says")
    return Film(orientation.upright(grey), orientation, dataset, tuple(notes))


def _from_array(pixels: NDArray, orientation: Orientation, colour: bool) -> Film:
    is_rgb = pixels.ndim == 3 and pixels.shape[2] == 3 and pixels.dtype == np.uint8
    if not (is_rgb or (pixels.ndim == 2 and pixels.dtype.kind in "uif")):
        raise UnusableFile(f"an array must be (rows, columns), or 8-bit RGB, not {pixels.dtype} of {pixels.shape}")
    check_size(*pixels.shape[:2])
    if is_rgb and colour:
        rgb = np.stack([orientation.upright(pixels[..., channel]) for channel in range(3)]) / np.float32(255)
        return Film(rgb.mean(0), orientation, rgb=rgb)
    if is_rgb:
        pixels = decoding.one_channel(pixels)
    if pixels.dtype.kind == "f":
        if not np.isfinite(pixels).all():
            raise UnusableFile("some of its pixels are not numbers")
        pixels = np.asarray(cv2.normalize(pixels.astype(float), np.empty(0), 0, 2**16 - 1, cv2.NORM_MINMAX), np.uint16)
    window = Dataset()
    if pixels.dtype == np.uint8:  # deeper pictures seldom fill their range, so they get percentiles
        window.WindowCenter, window.WindowWidth = 128, 256
    return Film(orientation.upright(grey_levels(pixels, window)[0]), orientation)
