"""Knowing a film again in another file, such as the same image in another transfer syntax."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from pleura_node.imaging.film import Film, resample
from pleura_node.imaging.header import text
from pleura_node.imaging.identity import UIDS, identity
from pleura_shared.identity import digest

_SAMPLE_SIDE, _THUMBNAIL_SIDE = 192, 12
_TOLERANCE = 6  # grey levels of 255, which leaves room for lossy compression


@dataclass(frozen=True)
class Likeness:
    """UIDs can repeat, so the image must agree too."""

    header: str  # a digest of its grid, its UIDs and its patient's and study's identity
    thumbnail: str  # in hexadecimal

    @classmethod
    def of(cls, film: Film) -> Self:
        facts: list[object] = [film.stored_shape]
        if film.header is not None:
            facts += [identity(film.header), *(text(film.header, keyword) for keyword in UIDS)]
        step = max(1, min(film.grey.shape) // _SAMPLE_SIDE)
        thumbnail = resample(film.grey[::step, ::step], _THUMBNAIL_SIDE, _THUMBNAIL_SIDE)
        return cls(digest(ascii(facts).encode()), np.round(thumbnail * 255).astype(np.uint8).tobytes().hex())

    def matches(self, other: "Likeness") -> bool:
        pairs = zip(bytes.fromhex(self.thumbnail), bytes.fromhex(other.thumbnail), strict=True)
        return self.header == other.header and all(abs(ours - theirs) <= _TOLERANCE for ours, theirs in pairs)
