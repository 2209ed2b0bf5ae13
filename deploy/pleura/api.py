"""The Python interface. Import these names from `pleura`."""

from collections.abc import Iterable, Mapping
from os import PathLike
from pathlib import Path
from typing import Any

from numpy import ndarray
from pydicom import Dataset

from pleura_node.datasets.pairs import Pair
from pleura_node.evaluation import evaluate as evaluation
from pleura_node.imaging.film import UnusableFile
from pleura_node.imaging.reader import Source
from pleura_node.results import segment
from pleura_node.results.table import Row
from pleura_node.segmentation.film_result import Findings, model_digest
from pleura_node.segmentation.predictor import Predictor
from pleura_shared.errors import PleuraError

__all__ = ["Findings", "PleuraError", "Row", "Segmenter", "UnusableFile", "adapt", "evaluate", "segment_folder"]

Place = str | PathLike[str]
Film = Place | Dataset | ndarray  # an array is (rows, columns), with bone bright
Labelled = Place | Iterable[tuple[Film, Mapping[str, Place | ndarray]]]  # a folder, or films with masks by structure


class Segmenter:
    """A model, loaded once, for one film at a time. Threads may share it."""

    def __init__(self, model: Place | None = None) -> None:
        self._predictor = Predictor.load(_optional(model))
        self._model = model_digest(_optional(model))
        self.structures: tuple[str, ...] = self._predictor.card.structures

    def segment(self, film: Film) -> Findings:
        """Raises `UnusableFile`, with the reason, unless the film is a frontal chest. The film is not changed."""
        return Findings(self._predictor, _source(film), self._model)


def segment_folder(folder: Place, out: Place, model: Place | None = None, *, shard: str = "1/1") -> list[Row]:
    """Writes a results folder as `pleura segment` does, and returns the rows of its table."""
    return segment.segment_folder(Path(folder), Path(out), _optional(model), shard)


def adapt(
    labelled: Labelled | None,
    out: Place,
    model: Place | None = None,
    *,
    unlabelled: Place | Iterable[Film] | None = None,
    prompts: Mapping[str, str] | None = None,
) -> list[str]:
    """Writes an adapted model as `pleura adapt` does, and returns what was decided, in words."""
    from pleura_node.adaptation.adapt import adapt  # only this needs CLIP's library

    others = [] if unlabelled is None else _unlabelled(unlabelled)
    pairs = None if labelled is None else _labelled(labelled)
    return adapt(pairs, Path(out), _optional(model), others, prompts=dict(prompts or {}))


def evaluate(labelled: Labelled, model: Place | None = None) -> dict[str, Any]:
    """The scores that `pleura evaluate --json` prints."""
    return evaluation.evaluate(_labelled(labelled), _optional(model))


def _optional(place: Place | None) -> Path | None:
    return None if place is None else Path(place)


def _unlabelled(films: Place | Iterable[Film]) -> Path | list[Source]:
    return Path(films) if isinstance(films, str | PathLike) else [_source(film) for film in films]


def _source(film: Film) -> Source:
    if isinstance(film, str | PathLike):
        return Path(film)
    if not isinstance(film, Dataset | ndarray):
        raise TypeError(f"A film is a path, a pydicom Dataset or a NumPy array, not {type(film).__name__}.")
    return film


def _labelled(labelled: Labelled) -> Path | list[Pair]:
    if isinstance(labelled, str | PathLike):
        return Path(labelled)
    return [
        (_source(film), {name: mask if isinstance(mask, ndarray) else Path(mask) for name, mask in masks.items()})
        for film, masks in labelled
    ]
