"""From a DICOM dataset to its stored pixel values."""

import io
import struct

import cv2
import imagecodecs
import numpy as np
from numpy.typing import NDArray
from PIL import Image
from pydicom import Dataset, uid
from pydicom.encaps import generate_frames
from pydicom.pixels import apply_color_lut, pixel_array
from pydicom.pixels.utils import get_j2k_parameters

from pleura_node.imaging.faults import DamagedFile
from pleura_node.imaging.film import UnusableFile
from pleura_node.imaging.header import number

# pydicom has no plugin for these JPEGs under a permissive licence, and its JPEG-LS plugin blocks other threads.
_DECODERS = {
    **dict.fromkeys([uid.JPEGExtended12Bit, uid.JPEGLossless, uid.JPEGLosslessSV1], "jpeg8_decode"),
    **dict.fromkeys([uid.JPEGLSLossless, uid.JPEGLSNearLossless], "jpegls_decode"),
}
_MARKER, _END_OF_IMAGE = 0xFF, b"\xff\xd9"
_STARTS_OF_FRAME = {*range(0xC0, 0xD0), 0xF7} - {0xC4, 0xC8, 0xCC}  # ITU-T T.81 table B.1, and JPEG-LS's
_MAX_TINT = 0.12  # of the brightest value, between the channels of a pixel that counts as grey
_MAX_COLOURED_SHARE = 0.05


def stored_values(dataset: Dataset, detail: int | None = None) -> NDArray[np.integer]:
    """(rows, columns), with the sign applied, unused bits cleared and any palette looked up.

    If it saves time, what is finer than `detail` pixels along the longer side is left out.
    """
    if "PixelData" not in dataset:
        raise DamagedFile("it has no pixel data; the file may be cut off")
    syntax, has_palette = dataset.file_meta.TransferSyntaxUID, dataset.PhotometricInterpretation == "PALETTE COLOR"
    # A stream can claim more than memory holds, so its size is checked before it is decoded.
    if syntax in uid.JPEG2000TransferSyntaxes:
        with Image.open(io.BytesIO(_frame(dataset)), formats=("JPEG2000",)) as picture:
            _check_shape(dataset, picture.size[::-1])
            if detail and not has_palette and (coarse := _coarse(dataset, picture, detail)) is not None:
                return coarse
    elif syntax in (*_DECODERS, uid.JPEGBaseline8Bit):
        _check_jpeg(dataset)

    if syntax in _DECODERS:
        pixels = getattr(imagecodecs, _DECODERS[syntax])(_frame(dataset))
    else:
        pixels = pixel_array(dataset, correct_unused_bits=False, allow_excess_frames=False)
    _check_shape(dataset, pixels.shape[:2])
    if pixels.ndim == 3:
        return one_channel(pixels)
    pixels = _without_unused_bits(pixels, dataset)
    return one_channel(apply_color_lut(pixels, dataset)) if has_palette else pixels


def one_channel(colour: NDArray) -> NDArray:
    """Grey that was saved as RGB. JPEG's rounding and a small coloured marker are allowed for."""
    tint = np.ptp(colour[::4, ::4, :3], axis=2)
    if (tint > _MAX_TINT * colour.max()).mean() > _MAX_COLOURED_SHARE:
        raise UnusableFile("a colour image, not a radiograph")
    return colour[..., 1]


def _without_unused_bits(pixels: NDArray, dataset: Dataset) -> NDArray[np.integer]:
    """Bits beyond BitsStored may hold an overlay, the top of values that HighBit puts there, or the image itself."""
    width, bits, signed = 8 * pixels.itemsize, dataset.BitsStored, dataset.PixelRepresentation
    native = pixels.astype(pixels.dtype.newbyteorder("="), copy=False)
    words = native.view(f"{'i' if signed else 'u'}{pixels.itemsize}")
    lowest = -(2 ** (bits - 1)) if signed else 0
    if bits >= width or (lowest <= int(words.min()) and int(words.max()) < lowest + 2**bits):
        return words

    unused, high_bit = width - bits, int(number(dataset, "HighBit") or 0)
    if bits <= high_bit < width:
        return (words << (width - 1 - high_bit)) >> unused
    # Clearing an overlay takes edges away. Clearing bits that the image uses, against its header, adds them.
    cleared = (words << unused) >> unused
    return min(cleared, words, key=_roughness)


def _roughness(pixels: NDArray) -> float:
    return float(np.abs(np.diff(pixels[::4].astype(np.float32))).mean())


def _check_shape(dataset: Dataset, shape: tuple[int, ...]) -> None:
    if shape != (dataset.Rows, dataset.Columns):
        raise DamagedFile("its pixels do not have the size that its header gives")


def _frame(dataset: Dataset) -> bytes:
    return next(generate_frames(dataset.PixelData, number_of_frames=1))


def _check_jpeg(dataset: Dataset) -> None:
    frame = _frame(dataset)
    goes_to_pillow = dataset.file_meta.TransferSyntaxUID == uid.JPEGBaseline8Bit  # which sees a cut itself
    if not goes_to_pillow and _END_OF_IMAGE not in frame.rstrip(b"\0")[-16:]:
        raise DamagedFile("its JPEG stream is cut off")  # libjpeg would fill in the missing part without complaint
    place = 2
    while not (frame[place] == _MARKER and frame[place + 1] in _STARTS_OF_FRAME):
        if frame[place] != _MARKER or frame[place + 1] == _MARKER:  # filling
            place += 1
        else:
            place += 2 + int.from_bytes(frame[place + 2 : place + 4])
    _check_shape(dataset, struct.unpack_from(">HH", frame, place + 5))


def _coarse(dataset: Dataset, picture: Image.Image, detail: int) -> NDArray[np.integer] | None:
    """JPEG 2000 holds each halved size too, and the finest two take nine tenths of the time. None if it cannot be."""
    rows, columns, stream = dataset.Rows, dataset.Columns, get_j2k_parameters(_frame(dataset))
    step = 4 if max(rows, columns) >= 4 * detail else 2
    unsigned = picture.mode == "I;16" and not dataset.PixelRepresentation and not stream.get("is_signed")
    plain = unsigned and stream.get("precision") == dataset.BitsStored and "PixelPaddingValue" not in dataset
    if not plain or max(rows, columns) < step * detail:
        return None
    try:
        picture._size = columns + -columns % step, rows + -rows % step  # Pillow would round what must be rounded up
        picture.reduce = step // 2  # type: ignore[method-assign, assignment]
        picture.load()
    except OSError:  # it holds too few sizes, or is damaged, which the full decoder will say
        return None
    small = np.asarray(picture) >> (16 - dataset.BitsStored)
    # A coarse pixel is centred on the first of the fine ones that it stands for, not on their middle.
    flags, to_small = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP, np.eye(2, 3) / step
    large = cv2.warpAffine(small, to_small, (columns, rows), flags=flags, borderMode=cv2.BORDER_REPLICATE)
    return np.asarray(large, np.uint16)
