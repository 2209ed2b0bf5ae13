"""Reading a film: a DICOM, PNG, JPEG or TIFF file, whatever it is called, or a dataset or array in memory."""

from copy import deepcopy
from pathlib import Path

import cv2
import numpy as np
from numpy.typing import NDArray
from pydicom import Dataset

from pleura_node.imaging import decoding, dicom_file, header
from pleura_node.imaging.faults import PassingFault, while_reading
from pleura_node.imaging.film import GREY, Film, Grey, InputFormat, Orientation, UnusableFile, check_size
from pleura_node.imaging.greyscale import grey_levels
from pleura_node.imaging.pictures import read_picture

Source = Path | Dataset | NDArray


def read_film(source: Source, input_format: InputFormat = GREY, detail: int | None = None) -> Film:
    """Raises `UnusableFile`, with the reason, for anything but a readable radiograph.

    A caller that will look at no more than `detail` pixels a side may say so, which makes some files quicker to read.
    """
    with while_reading():
        if isinstance(source, Dataset):
            return _from_dataset(dicom_file.mended(deepcopy(source)), detail)
        if isinstance(source, np.ndarray):
            return _from_array(source, Orientation(), input_format.colour)
        return _from_file(source, input_format, detail)


def _from_file(path: Path, input_format: InputFormat, detail: int | None) -> Film:
    if not path.is_file():
        raise PassingFault("not a file that can be read: it is missing, or a locked folder, a broken link or a device")
    with path.open("rb") as file:
        start = file.read(132)
    if not start:
        raise UnusableFile("an empty file")
    if dicom_file.is_dicom(start):
        return _from_dataset(dicom_file.read_dataset(path), detail)
    return _from_array(*read_picture(path, start), input_format.colour)


def _from_dataset(dataset: Dataset, detail: int | None) -> Film:
    header.check_radiograph(dataset)
    stored = decoding.stored_values(dataset, detail)
    del dataset.PixelData
    if dataset.PhotometricInterpretation == "PALETTE COLOR":
        grey, notes = _picture_greys(stored), list[str]()
    else:
        grey, notes = grey_levels(stored, dataset)
    orientation = header.orientation(dataset)
    if orientation != Orientation():
        notes.append("turned or mirrored upright, as its PatientOrientation says")
    return Film(orientation.upright(grey), orientation, dataset, tuple(notes), doubts=header.doubts(dataset))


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
    return Film(orientation.upright(_picture_greys(pixels)), orientation)


def _picture_greys(pixels: NDArray) -> Grey:
    """For values that are ready to be shown."""
    window = Dataset()
    if pixels.dtype == np.uint8:  # deeper pictures seldom fill their range, so they get percentiles
        window.WindowCenter, window.WindowWidth = 128, 256
    return grey_levels(pixels, window)[0]
