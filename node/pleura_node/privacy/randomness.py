"""Randomness that the guarantee rests on, straight from the operating system.

A seeded generator would not do: torch's keeps only 32 bits of its seed, which an attacker could search.
"""

import os

import numpy as np
import torch
from torch import Tensor


def uniform(count: int) -> Tensor:
    """float64, strictly between 0 and 1."""
    bits = np.frombuffer(os.urandom(8 * count), np.uint64) >> np.uint64(12)
    return torch.from_numpy((bits + 0.5) / 2**52)


def normal(count: int) -> Tensor:
    return torch.special.ndtri(uniform(count))


def poisson_sample(population: int, rate: float) -> list[int]:
    """Each member is drawn with probability `rate`, whoever else is."""
    return (uniform(population) < rate).nonzero().flatten().tolist()
