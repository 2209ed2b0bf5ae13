"""PNG, JPEG and TIFF files."""

from itertools import islice
from pathlib import Path

import numpy as np
import tifffile
from numpy.typing import NDArray
from PIL import ExifTags, Image

from pleura_node.imaging.decoding import one_channel
from pleura_node.imaging.film import Orientation, UnusableFile, check_size

_PILLOW_SIGNATURES = (b"\x89PNG", b"\xff\xd8\xff")
_TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_MAX_SAMPLES, _PAGES_LOOKED_AT = 4, 8
_EXIF_TURNS = {
    2: Orientation(flip_columns=True),
    3: Orientation(flip_rows=True, flip_columns=True),
    4: Orientation(flip_rows=True),
    5: Orientation(transpose=True),
    6: Orientation(transpose=True, flip_columns=True),
    7: Orientation(transpose=True, flip_rows=True, flip_columns=True),
    8: Orientation(transpose=True, flip_rows=True),
}


def read_picture(path: Path, start: bytes) -> tuple[NDArray, Orientation]:
    """Grey or 8-bit RGB pixels as they are stored, and their way up. `start` is the file's first bytes."""
    if start.startswith(_TIFF_SIGNATURES):
        return _read_tiff(path)
    if not start.startswith(_PILLOW_SIGNATURES):
        raise UnusableFile("not a DICOM, PNG, JPEG or TIFF file")
    with Image.open(path, formats=("PNG", "JPEG")) as picture:
        check_size(picture.height, picture.width)
        turn = picture.getexif().get(ExifTags.Base.Orientation, 1)
        pixels = np.asarray(picture if picture.mode in ("L", "I", "I;16") else picture.convert("RGB"))
    return pixels, _EXIF_TURNS.get(turn, Orientation())


def _read_tiff(path: Path) -> tuple[NDArray, Orientation]:
    """Pillow would turn the picture as it loads it, and leaves 16 bits that count from white uninverted."""
    with tifffile.TiffFile(path) as tiff:
        page = tiff.pages.first
        others = islice(tiff.pages, 1, _PAGES_LOOKED_AT)
        if page.imagedepth > 1 or any(other.shape == page.shape for other in others):  # a thumbnail is smaller
            raise UnusableFile("it has several frames")
        check_size(page.imagelength, page.imagewidth)
        check_size(max(page.imagelength, page.tilelength), max(page.imagewidth, page.tilewidth))
        if page.samplesperpixel > _MAX_SAMPLES or page.photometric == tifffile.PHOTOMETRIC.SEPARATED:
            raise UnusableFile("a colour image, not a radiograph")
        pixels = page.asarray(maxworkers=1)
        turn = page.tags.valueof("Orientation", 1)

        if page.axes.startswith("S"):
            pixels = np.moveaxis(pixels, 0, -1)
        if page.photometric == tifffile.PHOTOMETRIC.PALETTE:
            pixels = np.asarray(page.colormap).T[pixels]
        if pixels.ndim == 3:
            pixels = pixels[..., :3] if pixels.shape[2] >= 3 else pixels[..., 0]  # without its alpha
        if pixels.ndim == 3 and pixels.dtype != np.uint8:
            pixels = one_channel(pixels)
        if page.photometric == tifffile.PHOTOMETRIC.MINISWHITE:
            pixels = -pixels if pixels.dtype.kind == "f" else ~pixels
    return pixels, _EXIF_TURNS.get(turn, Orientation())
