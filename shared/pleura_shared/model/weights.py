"""A network's weights as one vector, which is how they travel."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

LARGEST = 1e4  # far above any trained weight, and low enough that no sum of weights overflows


def flatten(tensors: Iterable[Tensor]) -> Tensor:
    return torch.cat([tensor.detach().reshape(-1) for tensor in tensors])


@torch.no_grad()
def assign(parameters: Iterable[Tensor], vector: Tensor) -> None:
    """The inverse of `flatten`. Unlike torch's `vector_to_parameters`, it keeps the channels-last layout."""
    parameters = list(parameters)
    for parameter, values in zip(parameters, vector.split([p.numel() for p in parameters]), strict=True):
        parameter.copy_(values.view(parameter.shape))


def encode(vector: Tensor) -> bytes:
    return vector.cpu().numpy().astype("<f4").tobytes()


def made_sane(vector: Tensor) -> Tensor:
    return vector.nan_to_num(0).clamp(-LARGEST, LARGEST)


def is_sane(vector: Tensor) -> bool:
    return bool((vector.abs() <= LARGEST).all())


def decode(content: bytes) -> Tensor:
    """Raises ValueError unless these are weights of a sane size."""
    if len(content) % 4:
        raise ValueError("the wrong number of weights")
    if not is_sane(vector := torch.from_numpy(np.frombuffer(content, "<f4").astype(np.float32))):
        raise ValueError("weights that are huge or not numbers")
    return vector
