"""Muon (Jordan et al., 2024) for convolutions. torch's own takes only matrices, in bfloat16, which CPUs lack."""

from typing import Any

import torch
from torch import Tensor, nn

MUON_RATE, ADAM_RATE, DECAY = 0.015, 0.003, 0.025
_WARM_UP_STEPS, _COOLING_SHARE, _MAX_NORM = 50, 0.7, 2.0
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


class Optimiser:
    """Muon for the convolutions whose names start with one of `hidden`, and AdamW for all other weights."""

    def __init__(self, network: nn.Module, hidden: tuple[str, ...], steps: int) -> None:
        self._network, self._steps = network, steps
        named = dict(network.named_parameters())
        self._kernels = {name: one for name, one in named.items() if one.ndim == 4 and name.startswith(hidden)}
        self._momenta = {name: torch.zeros_like(weight) for name, weight in self._kernels.items()}
        others = [weight for name, weight in named.items() if name not in self._kernels]
        self._adam = torch.optim.AdamW(others, betas=(0.9, 0.99), weight_decay=DECAY)

    def descend(self, loss: Tensor, step: int) -> None:
        self._network.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(self._network.parameters(), _MAX_NORM)
        schedule = min((step + 1) / _WARM_UP_STEPS, 1, (self._steps - step) / (_COOLING_SHARE * self._steps))
        self._adam.param_groups[0]["lr"] = ADAM_RATE * schedule
        self._adam.step()
        for name, weight in self._kernels.items():
            muon_step(weight, self._momenta[name], MUON_RATE * schedule, DECAY)

    def state_dict(self) -> dict[str, Any]:
        return {"adam": self._adam.state_dict(), "momenta": self._momenta}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._adam.load_state_dict(state["adam"])
        self._momenta = state["momenta"]
