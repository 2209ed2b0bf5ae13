"""From a DICOM file to its stored pixel values."""

import io
from pathlib import Path

import cv2
import imagecodecs
import numpy as np
import pydicom
from numpy.typing import NDArray
from PIL import Image
from pydicom import Dataset, uid
from pydicom.encaps import generate_frames
from pydicom.pixels import pixel_array
from pydicom.pixels.utils import _get_jpg_parameters, get_j2k_parameters

from pleura_node.imaging.film import UnusableFile

# pydicom has no plugin for these JPEGs under a permissive licence, and its JPEG-LS plugin blocks other threads.
_DECODERS = {
    **dict.fromkeys([uid.JPEGExtended12Bit, uid.JPEGLossless, uid.JPEGLosslessSV1], "jpeg8_decode"),
    **dict.fromkeys([uid.JPEGLSLossless, uid.JPEGLSNearLossless], "jpegls_decode"),
}
_GROUPS_THAT_OPEN_A_FILE = (b"\x02\x00", b"\x08\x00", b"\x00\x08")


def is_dicom(start: bytes) -> bool:
    """From a file's first 132 bytes. Old files have no preamble, and begin with their first tag."""
    return start[128:132] == b"DICM" or start[:2] in _GROUPS_THAT_OPEN_A_FILE


def read_dataset(path: Path) -> Dataset:
    """Large values stay on disk until they are used, so rejecting a file by its header is quick."""
    return completed(pydicom.dcmread(path, force=True, defer_size="1 MB"))


def completed(dataset: Dataset) -> Dataset:
    """With a transfer syntax, which an old file or a dataset from memory may lack."""
    dataset.ensure_file_meta()
    if dataset.file_meta.get("MediaStorageSOPClassUID") == uid.MediaStorageDirectoryStorage:
        raise UnusableFile("a DICOMDIR index, not an image")
    if "SOPClassUID" not in dataset:
        raise UnusableFile("a damaged or cut-off DICOM file")
    if "TransferSyntaxUID" not in dataset.file_meta:
        implicit, little_endian = dataset.original_encoding
        explicit = uid.ExplicitVRBigEndian if little_endian is False else uid.ExplicitVRLittleEndian
        dataset.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian if implicit else explicit
    return dataset


def stored_values(dataset: Dataset, detail: int | None = None) -> NDArray[np.integer]:
    """(rows, columns), with the sign applied and unused bits cleared.

    If it saves time, what is finer than `detail` pixels along the longer side is left out.
    """
    syntax = dataset.file_meta.TransferSyntaxUID
    if dataset.PhotometricInterpretation == "PALETTE COLOR":
        raise UnusableFile("a colour image, not a radiograph")
    if syntax in uid.JPEG2000TransferSyntaxes:
        with Image.open(io.BytesIO(_frame(dataset)), formats=("JPEG2000",)) as picture:
            _check_shape(dataset, picture.size[::-1])  # a stream can claim more than memory holds
            if detail and (coarse := _coarse(dataset, picture, detail)) is not None:
                return coarse
    pixels = _decode_jpeg(dataset) if syntax in _DECODERS else pixel_array(dataset)
    if pixels.ndim == 3:
        pixels = one_channel(pixels)
    _check_shape(dataset, pixels.shape)
    return pixels


def one_channel(colour: NDArray) -> NDArray:
    """Grey that was saved as RGB. JPEG's rounding and a small coloured marker are allowed for."""
    spread = np.ptp(colour[::4, ::4, :3], axis=2)
    if (spread > 0.12 * colour.max()).mean() > 0.05:
        raise UnusableFile("a colour image, not a radiograph")
    return colour[..., 1]


def _check_shape(dataset: Dataset, shape: tuple[int, ...]) -> None:
    if shape != (dataset.Rows, dataset.Columns):
        raise UnusableFile("its pixels do not have the size that its header gives")


def _frame(dataset: Dataset) -> bytes:
    return next(generate_frames(dataset.PixelData, number_of_frames=1))


def _decode_jpeg(dataset: Dataset) -> NDArray[np.integer]:
    frame = _frame(dataset)
    if b"\xff\xd9" not in frame.rstrip(b"\0")[-16:]:  # libjpeg would fill in the missing part without complaint
        raise UnusableFile("its JPEG stream is cut off")
    stream = _get_jpg_parameters(frame)
    _check_shape(dataset, (stream.get("height", dataset.Rows), stream.get("width", dataset.Columns)))
    pixels = getattr(imagecodecs, _DECODERS[dataset.file_meta.TransferSyntaxUID])(frame)
    unused = max(0, 8 * pixels.itemsize - dataset.BitsStored)
    shifted = pixels << unused
    return (shifted.view(f"i{pixels.itemsize}") if dataset.PixelRepresentation else shifted) >> unused


def _coarse(dataset: Dataset, picture: Image.Image, detail: int) -> NDArray[np.integer] | None:
    """JPEG 2000 holds each halved size too, and the finest two take nine tenths of the time. None if it cannot be."""
    rows, columns, stream = dataset.Rows, dataset.Columns, get_j2k_parameters(_frame(dataset))
    # Pillow works out a quartered size wrongly if a side leaves a remainder of 1.
    step = 4 if max(rows, columns) >= 4 * detail and 1 not in (rows % 4, columns % 4) else 2
    unsigned = picture.mode == "I;16" and not dataset.PixelRepresentation and not stream.get("is_signed")
    plain = unsigned and stream.get("precision") == dataset.BitsStored and "PixelPaddingValue" not in dataset
    if not plain or max(rows, columns) < step * detail:
        return None
    try:
        picture.reduce = step // 2  # type: ignore[method-assign, assignment]
        picture.load()
    except OSError:  # it holds too few sizes, or is damaged, which the full decoder will say
        return None
    small = np.asarray(picture) >> (16 - dataset.BitsStored)
    # A coarse pixel is centred on the first of the fine ones that it stands for, not on their middle.
    flags, to_small = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP, np.eye(2, 3) / step
    large = cv2.warpAffine(small, to_small, (columns, rows), flags=flags, borderMode=cv2.BORDER_REPLICATE)
    return np.asarray(large, np.uint16)
