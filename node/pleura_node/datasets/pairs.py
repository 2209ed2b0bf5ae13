"""Labelled films that a program hands over, in place of a labelled folder."""

from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from pleura_node.datasets.errors import BadLabel
from pleura_node.datasets.folder import LabelledFolder
from pleura_node.datasets.grid import Grid
from pleura_node.datasets.labelled_film import LabelledFilm
from pleura_node.datasets.masks import MaskFile
from pleura_node.datasets.names import structure_name
from pleura_node.datasets.pixels import to_mask
from pleura_node.imaging.film import GREY, Film, InputFormat, Mask
from pleura_node.imaging.reader import Source, read_film

Pair = tuple[Source, Mapping[str, Path | NDArray]]  # a film, and its masks by structure


class LabelledPairs:
    """A film's id is its place among the pairs, from 0."""

    def __init__(self, pairs: Iterable[Pair]) -> None:
        self.images: dict[str, Source] = {}
        self.masks: dict[str, dict[str, Path | NDArray]] = {}
        for place, (film, masks) in enumerate(pairs):
            self.images[str(place)] = film
            self.masks[str(place)] = {structure_name(name): mask for name, mask in masks.items()}
        self.labelled_structures = tuple(sorted({name for masks in self.masks.values() for name in masks}))

    def structures_of(self, image_id: str) -> set[str]:
        return set(self.masks[image_id])

    def notes(self) -> list[str]:
        return []

    def film(self, image_id: str, input_format: InputFormat = GREY) -> Film:
        return read_film(self.images[image_id], input_format)

    def read(self, image_id: str, input_format: InputFormat = GREY) -> LabelledFilm:
        film = self.film(image_id, input_format)
        return LabelledFilm.of(image_id, film, self.stored_masks(image_id, Grid.of(film)), input_format)

    def stored_masks(self, image_id: str, grid: Grid) -> dict[str, Mask]:
        return {name: _mask(name, mask, grid) for name, mask in self.masks[image_id].items()}


Labelled = LabelledFolder | LabelledPairs


def _mask(structure: str, mask: Path | NDArray, grid: Grid) -> Mask:
    if isinstance(mask, Path):
        return MaskFile(mask).read(structure, grid)
    if mask.shape != grid.shape:
        raise BadLabel(f"its mask of the {structure} has the shape {mask.shape}, and the film has {grid.shape}")
    return to_mask(np.asarray(mask), structure, f"its mask of the {structure}")
