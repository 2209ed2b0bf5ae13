"""Finds one film filed under two patients, who would then count twice and get a weaker guarantee."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence

import cv2
import numpy as np
from numpy.typing import NDArray

from pleura_node.datasets.cache import CachedFilm
from pleura_node.datasets.labelled_film import THUMBNAIL_SIDE
from pleura_node.imaging.film import resample

# A coarse sketch finds candidates quickly. A fine one shows the ribs, which no two exposures have in the same place.
# Each has a side, and the reach over which its contrast is evened.
_COARSE, _FINE = (32, 1.5), (THUMBNAIL_SIDE, 2.0)
_CANDIDATE, _NEAR_COPY = 0.65, 0.7  # correlations
_FLAT = 0.1  # of the mean contrast: less than this is noise, and is not amplified
_BLOCK = 1024  # films at a time
_ALL_PAIRS = 8192  # films; up to so many, that is as quick as grouping them
_GROUPS, _GROUPS_A_FILM = 4096, 16


def find_copies(films: Sequence[CachedFilm], patients: Sequence[str], excused: Collection[str] = ()) -> Iterator[str]:
    """Each film that repeats one of another patient, in words. Two that are both `excused` may be alike."""

    def conflict(first: int, second: int) -> bool:
        return patients[first] != patients[second] and not (films[first].id in excused and films[second].id in excused)

    pairs = [
        (_equal([film.image_uid for film in films], patients), "have the same SOPInstanceUID"),
        (_equal([film.pixel_digest for film in films], patients), "have the same pixels"),
        (_alike(films, conflict), "look like one exposure"),
    ]
    reported: set[int] = set()
    for found, cause in pairs:
        for later, earlier in found:
            if conflict(later, earlier) and not {later, earlier} <= reported:
                reported |= {later, earlier}
                yield f"{films[later].id} and {films[earlier].id} {cause}"


def _equal(keys: Sequence[str], patients: Sequence[str]) -> Iterator[tuple[int, int]]:
    """Each film is paired with one film of another patient, however many share its key."""
    groups = defaultdict(list)
    for index, key in enumerate(keys):
        if key:
            groups[key].append(index)
    for first, *others in groups.values():
        strangers = [index for index in others if patients[index] != patients[first]]
        for index in others if strangers else ():
            partner = strangers[0] if patients[index] == patients[first] else first
            yield max(index, partner), min(index, partner)


def _alike(films: Sequence[CachedFilm], conflict: Callable[[int, int], bool]) -> list[tuple[int, int]]:
    """Each film is paired with one earlier film that it conflicts with, however many it resembles."""
    thumbnails = (film.thumbnail() for film in films)
    sketches = [(_sketch(image, *_COARSE), _sketch(image, *_FINE)) for image in thumbnails]
    coarse, fine = np.array([one for one, _ in sketches]), [one for _, one in sketches]
    partners: dict[int, int] = {}
    for group in _groups(coarse) if films else ():
        for later, candidates in _candidates(coarse, group, partners):
            for earlier in candidates:
                if conflict(later, earlier) and abs(_unit(fine[later]) @ _unit(fine[earlier])) > _NEAR_COPY:
                    partners[later] = earlier
                    break
    return sorted(partners.items())


def _groups(sketches: NDArray) -> list[NDArray]:
    """Places of films, in order, such that a film and its copy are together at least once.

    A film joins the groups of the random directions that its sketch lies nearest to (Becker et al., SODA 2016).
    """
    if len(sketches) <= _ALL_PAIRS:
        return [np.arange(len(sketches))]
    directions = _unit(np.random.default_rng(0).normal(size=(_GROUPS, sketches.shape[1])))
    joined = np.empty((len(sketches), _GROUPS_A_FILM), int)
    for start in range(0, len(sketches), _BLOCK):
        nearness = np.abs(_unit(sketches[start : start + _BLOCK]) @ directions.T)
        joined[start : start + _BLOCK] = np.argpartition(nearness, -_GROUPS_A_FILM)[:, -_GROUPS_A_FILM:]
    places = np.argsort(joined.ravel(), kind="stable") // _GROUPS_A_FILM
    return np.split(places, np.bincount(joined.ravel()).cumsum()[:-1])


def _candidates(sketches: NDArray, group: NDArray, settled: Collection[int]) -> Iterator[tuple[int, list[int]]]:
    """Each film of the group that resembles earlier ones, with those. A negative is a copy too, so no sign counts."""
    units = _unit(sketches[group])
    rows = np.flatnonzero([place not in settled for place in group.tolist()])
    for start in range(0, len(rows), _BLOCK):
        block = rows[start : start + _BLOCK]
        alike = (np.abs(units[block] @ units[: block[-1]].T) > _CANDIDATE) & (np.arange(block[-1]) < block[:, None])
        for row in np.flatnonzero(alike.any(1)):
            yield int(group[block[row]]), group[np.flatnonzero(alike[row])].tolist()


def _unit(sketches: NDArray) -> NDArray[np.float32]:
    vectors = sketches.astype(np.float32)
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True).clip(min=1)


def _sketch(image: NDArray, side: int, reach: float) -> NDArray[np.int8]:
    """The middle of a thumbnail, without the shading that all chests share or the contrast that a window gives."""
    thumbnail = resample(image, side, side)
    detail = thumbnail - cv2.GaussianBlur(thumbnail, (0, 0), 1)
    contrast = np.sqrt(cv2.GaussianBlur(detail**2, (0, 0), reach))
    evened = detail / (contrast + _FLAT * contrast.mean() + np.finfo(np.float32).eps)
    margin = side // 8
    middle = evened[margin:-margin, margin:-margin].ravel()
    centred = middle - middle.mean()
    return np.round(centred * 127 / max(1, np.abs(centred).max())).astype(np.int8)
