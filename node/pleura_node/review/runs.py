"""A mask as it travels to and from the page: the lengths of its stretches outside and inside, in turn, row by row."""

import numpy as np

from pleura_node.imaging.film import Mask
from pleura_shared.errors import PleuraError


def to_runs(mask: Mask) -> list[int]:
    """The first is outside, even if it is empty."""
    changes = np.flatnonzero(np.diff(mask.ravel(), prepend=False))
    return np.diff([0, *changes, mask.size]).tolist()


def from_runs(runs: list[int], shape: tuple[int, ...]) -> Mask:
    if sum(runs) != shape[0] * shape[1] or min(runs) < 0:
        raise PleuraError("That mask is not of this film's size. Reload the page.")
    return np.repeat(np.arange(len(runs)) % 2 == 1, runs).reshape(shape)
