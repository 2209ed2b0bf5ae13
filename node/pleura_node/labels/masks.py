"""Reading a label: a PNG mask, or the segments of a DICOM SEG."""

from pathlib import Path

import highdicom
import numpy as np
import pydicom
from numpy.typing import NDArray
from PIL import Image
from pydicom import uid

from pleura_node.imaging.film import UnusableFile
from pleura_node.labels.patients import fold

Mask = NDArray[np.bool_]
# SNOMED CT: right lung, left lung, lung, both lungs; heart
_CODES = {"3341006": "lungs", "44029006": "lungs", "39607008": "lungs", "74101002": "lungs", "80891009": "heart"}
_LUNG_LABELS = {"lung", "left lung", "right lung", "lung left", "lung right"}


class BadLabel(UnusableFile):
    """The film can be read, but its label cannot."""


def read_png_mask(path: Path, shape: tuple[int, ...]) -> Mask:
    """Zero is outside and one other value inside. A smoothed edge between them is cut halfway."""
    name = f"its mask in {path.parent.name}/"
    try:
        with Image.open(path, formats=("PNG",)) as picture:
            if picture.size != shape[::-1]:
                sizes = f"{picture.width} by {picture.height} pixels, and the film is {shape[1]} by {shape[0]}"
                raise BadLabel(f"{name} is {sizes}")
            pixels = np.asarray(picture)
            if pixels.ndim == 3:
                colour = np.asarray(picture.convert("RGBA"))
                pixels = colour[..., :3].max(2) * (colour[..., 3] > 0)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise BadLabel(f"{name} is not a readable PNG") from error
    if not (inside := pixels.max()):
        raise BadLabel(f"{name} is empty; delete it if the film is not labelled")
    if np.count_nonzero((pixels > 0) & (pixels < inside)) > 0.25 * np.count_nonzero(pixels == inside):
        raise BadLabel(f"{name} has values other than 0 and {inside}; give each structure its own mask")
    return np.asarray(pixels > inside / 2)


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
