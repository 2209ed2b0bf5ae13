"""Which films to label next: those that resemble many on which the model expects to do badly.

It is greedy facility location, with each film weighed by its expected error. The very worst films are often
oddities, and would teach little about the rest.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.spatial.distance import cdist

from pleura_node.imaging.likeness import Likeness

_MAX_COMPARED = 1000  # of a larger folder, an even sample stands for the rest


@dataclass(frozen=True)
class Candidate:
    likeness: Likeness
    expected_score: float | None


def suggest(candidates: Sequence[Candidate], labelled: Sequence[Likeness], count: int) -> list[int]:
    """Places in `candidates`, the most useful first. None resembles a labelled film or an earlier one needlessly."""
    if not candidates:
        return []
    places = _sample(len(candidates))
    looks = _looks([candidates[place].likeness for place in places])
    scores = [candidates[place].expected_score for place in places]
    errors = np.array([1.0 if score is None else max(1.0, 100 - score) for score in scores])

    distances = cdist(looks, looks, "sqeuclidean")
    scale = float(np.median(distances)) or 1.0
    similarity = np.exp(-distances / scale)
    covered = np.zeros(len(places))
    if labelled:
        known = _looks([labelled[place] for place in _sample(len(labelled))])
        covered = np.exp(-cdist(looks, known, "sqeuclidean") / scale).max(1)

    chosen: list[int] = []
    for _ in range(min(count, len(places))):
        gains = errors @ np.maximum(similarity - covered[:, None], 0)
        gains[chosen] = -1
        chosen.append(int(gains.argmax()))
        covered = np.maximum(covered, similarity[:, chosen[-1]])
    return [places[index] for index in chosen]


def _sample(size: int) -> list[int]:
    return np.linspace(0, size - 1, min(size, _MAX_COMPARED)).round().astype(int).tolist()


def _looks(likenesses: Sequence[Likeness]) -> NDArray:
    """Thumbnails, less their brightness and contrast."""
    greys = np.array([np.frombuffer(bytes.fromhex(one.thumbnail), np.uint8) for one in likenesses], float)
    return (greys - greys.mean(1, keepdims=True)) / (greys.std(1, keepdims=True) + 1)
