"""NRRD and NIfTI files of one slice, laid on the film as their headers say."""

import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import nibabel
import nrrd
import numpy as np
from numpy.typing import NDArray

from pleura_node.datasets.errors import BadLabel
from pleura_node.datasets.grid import ITK_AXES, Grid, turn_onto
from pleura_node.imaging.film import MAX_PIXELS, Orientation

VOLUME_SUFFIXES = (".seg.nrrd", ".nrrd", ".nii.gz", ".nii")
_RAS_TO_LPS, _LAS_TO_LPS = (-1, -1, 1), (1, -1, 1)
_SPACES = {
    "right-anterior-superior": _RAS_TO_LPS,
    "ras": _RAS_TO_LPS,
    "left-anterior-superior": _LAS_TO_LPS,
    "las": _LAS_TO_LPS,
}


class SlicerSegment(NamedTuple):
    label: str
    layer: int
    value: int


@dataclass(frozen=True)
class Volume:
    layers: list[NDArray]  # each (rows, columns); only Slicer's overlapping segments need more than one
    segments: list[SlicerSegment]


def is_volume(path: Path) -> bool:
    return path.name.lower().endswith(VOLUME_SUFFIXES)


def read_volume(path: Path, grid: Grid | None, source: str) -> Volume:
    """With no `grid`, the volume is itself a film."""
    read = _read_nrrd if path.suffix.lower() == ".nrrd" else _read_nifti
    return read(path, grid, source)


def _read_nifti(path: Path, grid: Grid | None, source: str) -> Volume:
    image: Any = nibabel.load(path)
    axes = _plane_axes(image.shape, source)
    directions = np.zeros((len(image.shape) + 3, 3))
    if _says_how_it_lies(image):
        directions[:3] = image.affine[:3, :3].T * _RAS_TO_LPS
    return Volume([_laid(np.asarray(image.dataobj), _turn(directions[axes], grid))], [])


def _says_how_it_lies(image: Any) -> bool:
    """Scripts give nibabel an identity affine, or just a spacing, for want of any. Reorienting moves the origin."""
    if not (image.header["sform_code"] or image.header["qform_code"]):
        return False
    return not np.array_equal(np.sign(image.affine), np.eye(4))


def _read_nrrd(path: Path, grid: Grid | None, source: str) -> Volume:
    fields = nrrd.read_header(str(path))
    sizes, segments = list(fields["sizes"]), _slicer_segments(fields)
    is_layered = bool(segments) and len(sizes) == 4
    layer_axis = (fields["kinds"].index("list") if "list" in fields.get("kinds", ()) else 0) if is_layered else None
    axes = _plane_axes(sizes, source, layer_axis)

    directions = np.zeros((len(sizes), 3))
    if (given := fields.get("space directions")) is not None:
        directions[:, : given.shape[1]] = given
    turn = _turn(directions[axes] * _SPACES.get(fields.get("space", "").lower(), 1), grid)

    voxels = nrrd.read(str(path))[0]
    layers = [_laid(layer, turn) for layer in ([voxels] if layer_axis is None else np.moveaxis(voxels, layer_axis, 0))]
    if grid and turn == Orientation():
        layers = [_uncropped(layer, fields, grid) for layer in layers]
    return Volume(layers, segments)


def _slicer_segments(fields: dict[str, Any]) -> list[SlicerSegment]:
    """Older files give each segment a layer of its own, and name neither layer nor value."""
    segments = []
    for key, label in fields.items():
        if match := re.fullmatch(r"Segment(\d+)_Name", key):
            prefix = f"Segment{match[1]}_"
            own_layer = int(match[1]) if len(fields["sizes"]) == 4 else 0
            layer = int(fields.get(prefix + "Layer", own_layer))
            segments.append(SlicerSegment(label, layer, int(fields.get(prefix + "LabelValue", 1))))
    return segments


def _uncropped(layer: NDArray, fields: dict[str, Any], grid: Grid) -> NDArray:
    """Slicer may keep only the box around the segments. It then records the box's place, and the film's extent."""
    geometry = re.search(r"Reference image geometry\|([^|]+)", fields.get("Segmentation_ConversionParameters", ""))
    offset = fields.get("Segmentation_ReferenceImageExtentOffset")
    if not (geometry and offset):
        return layer
    rows, columns = grid.shape
    extent = [float(number) for number in geometry[1].split(";")[16:20]]  # after a 4 by 4 matrix
    left, top = map(int, offset.split()[:2])
    margins = np.array([(top, rows - top - layer.shape[0]), (left, columns - left - layer.shape[1])])
    return np.pad(layer, margins) if extent == [0, columns - 1, 0, rows - 1] and margins.min() >= 0 else layer


def _plane_axes(sizes: list[int], source: str, layer_axis: int | None = None) -> list[int]:
    """Before any pixel is read."""
    axes = [axis for axis, size in enumerate(sizes) if size != 1 and axis != layer_axis]
    if len(axes) != 2 or math.prod(map(int, sizes)) > MAX_PIXELS:
        limit = f"one slice of at most {MAX_PIXELS // 10**6} million pixels"
        raise BadLabel(f"{source} is {' by '.join(map(str, sizes))} pixels, and must be {limit}")
    return axes


def _turn(directions: NDArray, grid: Grid | None) -> Orientation:
    return turn_onto(directions, grid.axes if grid else (ITK_AXES,))


def _laid(voxels: NDArray, turn: Orientation) -> NDArray:
    """Both formats put the column first."""
    return turn.upright(voxels.squeeze().T)
