"""Finds one film filed under two patients, who would then count twice and get a weaker guarantee."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from itertools import combinations_with_replacement

import cv2
import numpy as np
from numpy.typing import NDArray

from pleura_node.datasets.cache import CachedFilm
from pleura_node.datasets.labelled_film import THUMBNAIL_SIDE
from pleura_node.imaging.film import resample

# A coarse sketch finds candidates quickly. A fine one shows the ribs, which no two exposures have in the same place.
_COARSE, _FINE = (
    (32, 1.5),
    (THUMBNAIL_SIDE, 2.0),
)  # the thumbnail's side, and the reach over which its contrast is evened
_CANDIDATE, _NEAR_COPY = 0.65, 0.7  # correlations
_FLAT = 0.1  # of the mean contrast: less than this is noise, and is not amplified
_BLOCK = 2048


def find_copies(films: Sequence[CachedFilm], patients: Sequence[str], excused: Collection[str] = ()) -> Iterator[str]:
    """Each film that repeats one of another patient, in words. Two that are both `excused` may be alike."""

    def conflict(first: int, second: int) -> bool:
        return patients[first] != patients[second] and not (films[first].id in excused and films[second].id in excused)

    pairs = [
        (_equal([film.image_uid for film in films], patients), "have the same SOPInstanceUID"),
        (_equal([film.pixel_digest for film in films], patients), "have the same pixels"),
        (_alike(films), "look like one exposure"),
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


def _alike(films: Sequence[CachedFilm]) -> Iterator[tuple[int, int]]:
    """All pairs are compared, in blocks: a hashed or tree search would miss some of the fainter copies."""
    coarse, fine = [], []
    for film in films:
        image = film.thumbnail()
        coarse.append(_sketch(image, *_COARSE))
        fine.append(_sketch(image, *_FINE))
    for above, below in combinations_with_replacement(range(0, len(films), _BLOCK), 2):
        likeness = _correlations(coarse[below : below + _BLOCK], coarse[above : above + _BLOCK])
        for later, earlier in np.argwhere(likeness > _CANDIDATE) + np.array([below, above]):
            if earlier < later and _correlations([fine[later]], [fine[earlier]]).item() > _NEAR_COPY:
                yield int(later), int(earlier)


def _correlations(first: list[NDArray], second: list[NDArray]) -> NDArray:
    """Without their sign, for a negative is a copy too."""
    rows, columns = (np.array(sketches, np.float32) for sketches in (first, second))
    for block in (rows, columns):
        block /= np.linalg.norm(block, axis=1, keepdims=True).clip(min=1)
    return np.abs(rows @ columns.T)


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
