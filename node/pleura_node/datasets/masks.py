"""Reading a mask file: PNG, TIFF, NRRD or NIfTI."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps

from pleura_node.datasets.errors import BadLabel
from pleura_node.datasets.grid import Grid
from pleura_node.datasets.names import part_named, same_organ, words
from pleura_node.datasets.parts import join_parts, join_unnamed
from pleura_node.datasets.pixels import to_mask
from pleura_node.datasets.volumes import VOLUME_SUFFIXES, Volume, is_volume, read_volume
from pleura_node.imaging.film import Mask
from pleura_shared.structures import KNOWN

MASK_SUFFIXES = (".png", ".tif", ".tiff", *VOLUME_SUFFIXES)
_WHITE_IS_ZERO = 0


@dataclass(frozen=True)
class MaskFile:
    """A file that holds a structure, or one side of it."""

    path: Path
    side: str = ""

    def read(self, structure: str, grid: Grid) -> Mask:
        source = f"its mask in {self.path.parent.name}/"
        volume = read_labels(self.path, grid, source)
        if volume.segments:
            return _from_segments(volume, structure, source)
        return to_mask(volume.layers[0], structure, source)


def mask_id(name: str) -> str:
    """A mask file's name without its suffix, or "" if it is no mask file."""
    return next((name[: -len(suffix)] for suffix in MASK_SUFFIXES if name.lower().endswith(suffix)), "")


def read_labels(path: Path, grid: Grid, source: str, *, indices: bool = False) -> Volume:
    """The file's values on the film's grid. A palette gives its colours, unless `indices` are wanted."""
    with unless_damaged(source):
        volume = (
            read_volume(path, grid, source) if is_volume(path) else Volume([_picture(path, grid, source, indices)], [])
        )
    grid.check(volume.layers[0].shape[:2], source)
    return volume


@contextmanager
def unless_damaged(source: str) -> Iterator[None]:
    try:
        yield
    except BadLabel:
        raise
    except Exception as error:  # each reader raises its own kinds, and their text may quote a header
        raise BadLabel(f"{source} is damaged, or not what its name says ({type(error).__name__})") from error


def _picture(path: Path, grid: Grid, source: str, indices: bool) -> NDArray:
    # Given a path, Pillow maps a plain TIFF into memory, with its sides swapped if its tag turns it.
    with path.open("rb") as file, Image.open(file, formats=("PNG", "TIFF")) as picture:
        if sorted(picture.size) != sorted(grid.shape):  # before any pixel is read; EXIF may yet turn it
            grid.check(picture.size[::-1], source)
        if getattr(picture, "n_frames", 1) > 1:
            raise BadLabel(f"{source} has several pages; keep one")
        tags = dict(picture.getexif())
        shown = ImageOps.exif_transpose(picture)
    pixels = np.asarray(shown)
    if shown.mode == "1" and tags.get(ExifTags.Base.PhotometricInterpretation) == _WHITE_IS_ZERO:
        pixels = ~pixels  # tifffile saves booleans so, and Pillow has swapped them
    elif pixels.ndim == 3 or not (indices or _shows_its_values(shown, pixels)):
        pixels = np.asarray(shown.convert("RGBA"))
    if tags.get(ExifTags.Base.Orientation, 1) == 1:
        return pixels
    channels = [grid.exif.stored(channel) for channel in np.moveaxis(np.atleast_3d(pixels), 2, 0)]
    return channels[0] if pixels.ndim == 2 else np.dstack(channels)


def _shows_its_values(picture: Image.Image, values: NDArray) -> bool:
    """A palette's order is often arbitrary. Its indices count only if they are 0 in the corners, and one other."""
    if picture.mode != "P":
        return not picture.has_transparency_data
    corners = values[np.ix_([0, -1], [0, -1])]
    return not corners.any() and sum(count > 0 for count in picture.histogram()) <= 2


def _from_segments(volume: Volume, structure: str, source: str) -> Mask:
    """Slicer's segments that are named for the structure. If none is, those that are named for nothing else."""
    with unless_damaged(source):
        masks = [(one.label, volume.layers[one.layer] == one.value) for one in volume.segments]
    if any(layer.any() for layer in volume.layers) and not any(mask.any() for _, mask in masks):
        return to_mask(volume.layers[0], structure, source)  # another program has changed the values
    if structure not in KNOWN:
        named = [mask for label, mask in masks if words(label) == words(structure)]
        drawn = [mask for _, mask in masks if mask.any()] or [masks[0][1]]
        return np.logical_or.reduce(named) if named else join_unnamed(structure, drawn, source)

    parts = [(part, mask) for label, mask in masks if (part := part_named(label))]
    unknown = [(label, mask) for label, mask in masks if not part_named(label)]
    own = [(part.side, mask) for part, mask in parts if part.structure == structure]
    own = own or [(part.side, mask) for part, mask in parts if same_organ(part.structure, structure)]
    if own:
        return join_parts(structure, own, source, dict(unknown))
    if not unknown:
        raise BadLabel(f"{source} has segments for other structures, and none for the {structure}")
    return join_unnamed(structure, [mask for _, mask in unknown if mask.any()] or [unknown[0][1]], source)
