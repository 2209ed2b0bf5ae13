"""Labelled films that a program hands over, in place of a labelled folder."""

from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from pleura_node.datasets.folder import LabelledFilm, LabelledFolder
from pleura_node.datasets.masks import BadLabel, binary, read_mask
from pleura_node.imaging.film import GREY, InputFormat, Mask
from pleura_node.imaging.reader import Source, read_film
from pleura_shared.records import check_name, fold

Pair = tuple[Source, Mapping[str, Path | NDArray]]  # a film, and its masks by structure


class LabelledPairs:
    """A film's id is its place among the pairs, from 0."""

    def __init__(self, pairs: Iterable[Pair]) -> None:
        self.images: dict[str, Source] = {}
        self.masks: dict[str, dict[str, Path | NDArray]] = {}
        for place, (film, masks) in enumerate(pairs):
            self.images[str(place)] = film
            self.masks[str(place)] = {check_name(fold(name), "structure"): mask for name, mask in masks.items()}
        self.labelled_structures = tuple(sorted({name for masks in self.masks.values() for name in masks}))

    def read(self, image_id: str, input_format: InputFormat = GREY) -> LabelledFilm:
        film = read_film(self.images[image_id], input_format)
        masks = {name: _mask(name, mask, film.stored_shape) for name, mask in self.masks[image_id].items()}
        return LabelledFilm.of(image_id, film, masks, input_format)


Labelled = LabelledFolder | LabelledPairs


def open_labelled(labelled: Path | Iterable[Pair]) -> Labelled:
    return LabelledFolder(labelled) if isinstance(labelled, Path) else LabelledPairs(labelled)


def _mask(structure: str, mask: Path | NDArray, shape: tuple[int, ...]) -> Mask:
    if isinstance(mask, Path):
        return read_mask(mask, shape)
    if mask.shape != shape:
        raise BadLabel(f"its mask of the {structure} has the shape {mask.shape}, and the film has {shape}")
    return binary(np.asarray(mask), f"its mask of the {structure}")
