"""Muon (Jordan et al., 2024) for convolutions. torch's own takes only matrices, in bfloat16, which CPUs lack."""

import torch
from torch import Tensor

_NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)


def orthogonalised(update: Tensor) -> Tensor:
    """`update`, as a matrix with a row for each output channel, with every singular value brought near 1."""
    a, b, c = _NEWTON_SCHULZ
    matrix = update.flatten(1) / (update.norm() + 1e-7)
    for _ in range(5):
        gram = matrix @ matrix.T
        matrix = a * matrix + (b * gram + c * gram @ gram) @ matrix
    return matrix.view(update.shape)


@torch.no_grad()
def muon_step(weight: Tensor, momentum: Tensor, learning_rate: float, decay: float) -> None:
    assert weight.grad is not None
    momentum.lerp_(weight.grad, 0.05)
    weight.mul_(1 - learning_rate * decay).sub_(orthogonalised(weight.grad.lerp(momentum, 0.95)), alpha=learning_rate)
