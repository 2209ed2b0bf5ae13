"""From a DICOM file to its stored pixel values."""

from pathlib import Path

import imagecodecs
import numpy as np
import pydicom
from numpy.typing import NDArray
from pydicom import Dataset, uid
from pydicom.encaps import generate_frames
from pydicom.pixels import pixel_array

from pleura_node.imaging.film import UnusableFile, check_size

_WITHOUT_PYDICOM_PLUGIN = (uid.JPEGExtended12Bit, uid.JPEGLossless, uid.JPEGLosslessSV1)
_GROUPS_THAT_OPEN_A_FILE = (b"\x02\x00", b"\x08\x00", b"\x00\x08")


def is_dicom(start: bytes) -> bool:
    """From a file's first 132 bytes. Old files have no preamble, and begin with their first tag."""
    return start[128:132] == b"DICM" or start[:2] in _GROUPS_THAT_OPEN_A_FILE


def read_dataset(path: Path) -> Dataset:
    """Large values stay on disk until they are used, so rejecting a file by its header is quick."""
    dataset = pydicom.dcmread(path, force=True, defer_size="1 MB")
    if dataset.file_meta.get("MediaStorageSOPClassUID") == uid.MediaStorageDirectoryStorage:
        raise UnusableFile("a DICOMDIR index, not an image")
    if "SOPClassUID" not in dataset:
        raise UnusableFile("a damaged or cut-off DICOM file")
    if "TransferSyntaxUID" not in dataset.file_meta:
        implicit, little_endian = dataset.original_encoding
        explicit = uid.ExplicitVRLittleEndian if little_endian else uid.ExplicitVRBigEndian
        dataset.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian if implicit else explicit
    return dataset


def stored_values(dataset: Dataset) -> NDArray[np.integer]:
    """(rows, columns), with the sign applied and unused bits cleared."""
    syntax = dataset.file_meta.TransferSyntaxUID
    if dataset.PhotometricInterpretation == "PALETTE COLOR":
        raise UnusableFile("a colour image, not a radiograph")
    pixels = _decode_jpeg(dataset) if syntax in _WITHOUT_PYDICOM_PLUGIN else pixel_array(dataset)
    if pixels.ndim == 3:
        pixels = one_channel(pixels)
    check_size(*pixels.shape)
    if pixels.shape != (dataset.Rows, dataset.Columns):
        raise UnusableFile("its pixels do not have the size that its header gives")
    return pixels


def one_channel(colour: NDArray) -> NDArray:
    """Grey that was saved as RGB. JPEG's rounding and a small coloured marker are allowed for."""
    spread = np.ptp(colour[::4, ::4, :3], axis=2)
    if (spread > 0.12 * colour.max()).mean() > 0.05:
        raise UnusableFile("a colour image, not a radiograph")
    return colour[..., 1]


def _decode_jpeg(dataset: Dataset) -> NDArray[np.integer]:
    frame = next(generate_frames(dataset.PixelData, number_of_frames=1))
    if b"\xff\xd9" not in frame[-16:]:  # libjpeg would fill in the missing part without complaint
        raise UnusableFile("its JPEG stream is cut off")
    pixels = imagecodecs.jpeg8_decode(frame)
    unused = max(0, 8 * pixels.itemsize - dataset.BitsStored)
    shifted = pixels << unused
    return (shifted.view(f"i{pixels.itemsize}") if dataset.PixelRepresentation else shifted) >> unused
