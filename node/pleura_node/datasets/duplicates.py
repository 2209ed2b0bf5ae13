"""Finds one film filed under two patients, who would then count twice and get a weaker guarantee."""

from collections.abc import Iterator

import cv2
import numpy as np

from pleura_node.datasets.cache import CachedFilm
from pleura_node.imaging.film import resample
from pleura_shared.identity import digest

_ALIKE = 0.97  # re-encoded copies of the public films score over 0.98, and different films under 0.9
_BLOCK = 1024


def find_copies(films: list[CachedFilm], patients: list[str]) -> Iterator[tuple[str, str, bool]]:
    """(a film, an earlier film of another patient that it repeats, whether their pixels are equal)."""
    first_with_pixels: dict[str, int] = {}
    exact: set[int] = set()
    sketches = np.empty((len(films), 24 * 24), np.float32)
    for index, film in enumerate(films):
        image = film.load().image[0].numpy()
        sketches[index] = _sketch(image)
        first = first_with_pixels.setdefault(digest(image.tobytes()), index)
        if patients[first] != patients[index]:
            exact.add(index)
            yield film.id, films[first].id, True
    owners = np.unique(patients, return_inverse=True)[1]
    for start in range(0, len(films), _BLOCK):
        end = min(start + _BLOCK, len(films))
        alike = np.tril(sketches[start:end] @ sketches[:end].T > _ALIKE, start - 1)
        alike &= owners[start:end, None] != owners[:end]
        for row in np.flatnonzero(alike.any(1)):
            if start + row not in exact:
                yield films[start + row].id, films[alike[row].argmax()].id, False


def _sketch(image: np.ndarray) -> np.ndarray:
    """The middle of a thumbnail, without the broad shading that all chests share."""
    thumbnail = resample(image, 32, 32)
    detail = (thumbnail - cv2.GaussianBlur(thumbnail, (0, 0), 1))[4:-4, 4:-4].ravel()
    return detail / (np.linalg.norm(detail) + 1e-9)
