"""The Python interface. Import these names from `pleura`."""

from collections.abc import Iterable, Mapping
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy import ndarray
from PIL import Image, ImageOps
from pydicom import Dataset

from pleura_node.adaptation.report import Adaptation
from pleura_node.datasets.pairs import Pair
from pleura_node.evaluation import evaluate as evaluation
from pleura_node.imaging.film import UnusableFile
from pleura_node.imaging.reader import Source
from pleura_node.parallel import in_parallel
from pleura_node.results import segment
from pleura_node.results.table import Extras, Row
from pleura_node.segmentation.film_result import Findings
from pleura_node.segmentation.predictor import Predictor
from pleura_shared.errors import PleuraError

__all__ = [
    "Adaptation",
    "Findings",
    "PleuraError",
    "Row",
    "Segmenter",
    "UnusableFile",
    "adapt",
    "evaluate",
    "segment_folder",
]

Place = str | PathLike[str]
Film = Place | Dataset | ndarray | torch.Tensor | Image.Image  # an array is (rows, columns), with bone bright
Structures = str | Iterable[str] | None  # "all", some names, or the model's default
Labelled = Place | Iterable[tuple[Film, Mapping[str, Place | ndarray]]]  # a folder, or films with masks by structure


class Segmenter:
    """A model, loaded once. Threads may share it."""

    def __init__(self, model: Place | None = None, *, structures: Structures = None) -> None:
        self._predictor = Predictor.load(_optional(model), structures)
        self.structures: tuple[str, ...] = self._predictor.structures

    @property
    def module(self) -> torch.nn.Module:
        """(batch, 1, 256, 256) images, such as `Findings.image`, to (batch, structures, 256, 256) logits."""
        return self._predictor.module

    def segment(self, film: Film) -> Findings:
        """Raises `UnusableFile`, with the reason, unless the film is a frontal chest. The film is not changed."""
        return Findings(self._predictor, _source(film))

    def segment_batch(self, films: Iterable[Film]) -> list[Findings | UnusableFile]:
        """Several at once: a list, or an array or tensor whose first axis is the batch. A bad film stops no other."""

        def attempt(film: Film) -> Findings | UnusableFile:
            try:
                return self.segment(film)
            except UnusableFile as reason:
                return reason

        return list(in_parallel(attempt, films))


def segment_folder(
    folder: Place,
    out: Place,
    model: Place | None = None,
    *,
    shard: str = "1/1",
    structures: Structures = None,
    identifiers: bool = False,
    crops: bool = False,
) -> list[Row]:
    """Writes a results folder as `pleura segment` does, and returns the rows of its table."""
    extras = Extras(identifiers=identifiers, crops=crops)
    return segment.segment_folder(Path(folder), Path(out), _optional(model), shard, structures, extras)


def adapt(
    labelled: Labelled | None,
    out: Place,
    model: Place | None = None,
    *,
    unlabelled: Place | Iterable[Film] | None = None,
    prompts: Mapping[str, str] | None = None,
) -> Adaptation:
    """Writes an adapted model as `pleura adapt` does, and returns whether that helped."""
    from pleura_node.adaptation.adapt import adapt  # only this needs CLIP's library

    others = [] if unlabelled is None else _unlabelled(unlabelled)
    pairs = None if labelled is None else _labelled(labelled)
    return adapt(pairs, Path(out), _optional(model), others, prompts=dict(prompts or {}))


def evaluate(labelled: Labelled, model: Place | None = None, *, baseline: Place | None = None) -> dict[str, Any]:
    """The scores that `pleura evaluate --json` prints."""
    return evaluation.evaluate(_labelled(labelled), _optional(model), _optional(baseline))


def _optional(place: Place | None) -> Path | None:
    return None if place is None else Path(place)


def _unlabelled(films: Place | Iterable[Film]) -> Path | list[Source]:
    return Path(films) if isinstance(films, str | PathLike) else [_source(film) for film in films]


def _source(film: Film) -> Source:
    if isinstance(film, str | PathLike):
        return Path(film)
    if isinstance(film, Image.Image):
        upright = ImageOps.exif_transpose(film)
        return np.asarray(upright if upright.mode in ("L", "I", "I;16", "F") else upright.convert("RGB"))
    if isinstance(film, torch.Tensor):
        return _from_tensor(film.detach().cpu())
    if not isinstance(film, Dataset | ndarray):
        raise TypeError(f"A film is a path, a Dataset, an array, a tensor or a PIL image, not {type(film).__name__}.")
    return film


def _from_tensor(film: torch.Tensor) -> ndarray:
    """Its channels come first, if it has any."""
    pixels = (film.float() if film.is_floating_point() else film).numpy()
    if pixels.ndim == 3 and len(pixels) in (1, 3) and (pixels == pixels[0]).all():
        return pixels[0]
    return np.moveaxis(pixels, 0, -1) if pixels.ndim == 3 and len(pixels) == 3 else pixels


def _labelled(labelled: Labelled) -> Path | list[Pair]:
    if isinstance(labelled, str | PathLike):
        return Path(labelled)
    return [
        (_source(film), {name: mask if isinstance(mask, ndarray) else Path(mask) for name, mask in masks.items()})
        for film, masks in labelled
    ]
