"""Reading a label: a PNG, NRRD or NIfTI mask, or the segments of a DICOM SEG."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import cv2
import highdicom
import nibabel
import nrrd
import numpy as np
import pydicom
from numpy.typing import NDArray
from PIL import Image
from pydicom import uid

from pleura_node.imaging.film import Mask, UnusableFile
from pleura_shared.records import fold

MASK_SUFFIXES = (".png", ".seg.nrrd", ".nrrd", ".nii.gz", ".nii")
# SNOMED CT: right lung, left lung, lung, both lungs; heart
_CODES = {"3341006": "lungs", "44029006": "lungs", "39607008": "lungs", "74101002": "lungs", "80891009": "heart"}
_LUNG_LABELS = {"lung", "left lung", "right lung", "lung left", "lung right"}


class BadLabel(UnusableFile):
    """The film can be read, but its label cannot."""


def mask_id(name: str) -> str:
    """The id of the film that a mask file is named after, or "" if it is no mask file."""
    return next((name[: -len(suffix)] for suffix in MASK_SUFFIXES if name.lower().endswith(suffix)), "")


def read_mask(path: Path, shape: tuple[int, ...]) -> Mask:
    name = f"its mask in {path.parent.name}/"

    def check(*sizes: int) -> None:
        """Before any pixel is read. Columns come first, and axes of length 1 do not count."""
        if (found := tuple(size for size in sizes if size != 1)) != shape[::-1]:
            raise BadLabel(f"{name} is {' by '.join(map(str, found))} pixels, and the film is {shape[1]} by {shape[0]}")

    try:
        pixels = {".png": _png, ".nrrd": _nrrd}.get(path.suffix.lower(), _nifti)(path, check)
    except BadLabel:
        raise
    except Exception as error:  # each reader raises its own kinds
        raise BadLabel(f"{name} is damaged, or not what its name says ({type(error).__name__})") from error
    return binary(pixels, name)


def binary(pixels: NDArray, name: str) -> Mask:
    """Zero is outside and one other value inside. A smoothed edge between them is cut halfway."""
    if not (inside := pixels.max()) > 0:
        raise BadLabel(f"{name} is empty; delete it if the film is not labelled")
    between = (pixels != 0) & (pixels != inside)
    if between.any() and (stray := _away_from_edges(between, pixels > inside / 2)).any():
        raise BadLabel(
            f"{name} has stray values, such as {pixels[stray][0]} beside 0 and {inside}; use one label a file"
        )
    return np.asarray(pixels > inside / 2)


def _away_from_edges(between: Mask, mask: Mask) -> Mask:
    """In-between values that smoothing could not have left."""
    reach = 2 * max(3, max(mask.shape) // 100) + 1
    edge = cv2.morphologyEx(np.ascontiguousarray(mask, np.uint8), cv2.MORPH_GRADIENT, np.ones((reach, reach), np.uint8))
    return between & (edge == 0)


def _png(path: Path, check: Callable[..., None]) -> NDArray:
    with Image.open(path, formats=("PNG",)) as picture:
        check(*picture.size)
        if (pixels := np.asarray(picture)).ndim == 2:
            return pixels
        colour = np.asarray(picture.convert("RGBA"))
    return colour[..., :3].max(2) * (colour[..., 3] > 0)


def _nrrd(path: Path, check: Callable[..., None]) -> NDArray:
    check(*nrrd.read_header(str(path))["sizes"])
    return nrrd.read(str(path))[0].squeeze().T


def _nifti(path: Path, check: Callable[..., None]) -> NDArray:
    """The affine is not applied: tools built on ITK keep the order of the film's own pixels."""
    image: Any = nibabel.load(path)
    check(*image.shape)
    return np.asarray(image.dataobj).squeeze().T


def seg_index(path: Path) -> tuple[list[str], set[str]] | None:
    """The images that a SEG refers to and the structures in it, or None if the file is no SEG."""
    wanted = ["SOPClassUID", "ReferencedSeriesSequence", "SourceImageSequence", "SegmentSequence"]
    try:
        dataset = pydicom.dcmread(path, stop_before_pixels=True, specific_tags=wanted)
        if dataset.get("SOPClassUID") not in (uid.SegmentationStorage, "1.2.840.10008.5.1.4.1.1.66.7"):
            return None
        images = {str(tag.value) for tag in dataset.iterall() if tag.keyword == "ReferencedSOPInstanceUID"}
        return sorted(images), {_structure(segment) for segment in dataset.SegmentSequence}
    except Exception:  # whatever it is, the film reader will give the reason
        return None


def read_seg(path: Path, image_uid: str, shape: tuple[int, ...]) -> dict[str, Mask]:
    try:
        dataset = pydicom.dcmread(path)
        for group in dataset.get("SharedFunctionalGroupsSequence", ()):
            for measures in group.get("PixelMeasuresSequence", ()):
                measures.setdefault("SliceThickness", None)  # highdicom cannot parse the item without it
        seg = highdicom.seg.Segmentation.from_dataset(dataset, copy=False)
        masks: dict[str, Mask] = {}
        for number in seg.segment_numbers:
            plane = seg.get_pixels_by_source_instance(
                [image_uid],
                segment_numbers=[number],
                ignore_spatial_locations=True,
                assert_missing_frames_are_empty=True,
            )[0, ..., 0]
            structure = _structure(seg.get_segment_description(number))
            masks[structure] = masks.get(structure, False) | (plane >= 0.5)
    except Exception as error:
        raise BadLabel(f"its SEG, {path.name}, could not be read ({type(error).__name__})") from error
    if (seg.Rows, seg.Columns) != shape:
        raise BadLabel(f"its SEG, {path.name}, is not the size of the film")
    return {structure: mask for structure, mask in masks.items() if mask.any()}


def _structure(segment: pydicom.Dataset) -> str:
    """By code, then by label; never by number."""
    label = fold(str(segment.SegmentLabel))
    code = str(segment.SegmentedPropertyTypeCodeSequence[0].get("CodeValue"))
    return _CODES.get(code) or ("lungs" if label.replace("_", " ") in _LUNG_LABELS else label)
