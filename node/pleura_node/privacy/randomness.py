"""Randomness that the guarantee rests on, straight from the operating system.

A seeded generator would not do: torch's keeps only 32 bits of its seed, which an attacker could search.
"""

import os

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


def normal(count: int) -> Tensor:
    """float64. The sign is drawn apart from the size, so both tails get all the precision that floats have near 0."""
    words = _words(count)
    tail_probability = ((words >> np.uint64(1)) + 0.5) / 2**64
    sign = np.where(words & np.uint64(1), 1.0, -1.0)
    return torch.from_numpy(sign) * torch.special.ndtri(torch.from_numpy(tail_probability))


def two_sided_geometric(epsilon: float) -> int:
    """Added to a count, it gives ε-DP with δ = 0 (Ghosh, Roughgarden and Sundararajan, STOC 2009)."""
    first, second = np.floor(-np.log((_words(2) + 0.5) / 2**64) / epsilon)
    return int(first - second)


def poisson_sample(population: int, rate: float) -> list[int]:
    """Each member is drawn with probability `rate`, whoever else is."""
    uniform = (_words(population) >> np.uint64(11)) / 2**53
    return np.flatnonzero(uniform < rate).tolist()


def _words(count: int) -> NDArray[np.uint64]:
    return np.frombuffer(os.urandom(8 * count), np.uint64)
