"""Each patient's own gradient of the segmenter's trunk, from one pass over a batch.

The trunk treats each film of a batch alike and apart. So a layer's input and the gradient at its output, row by row,
give what a pass over that film alone would (Goodfellow, arXiv:1510.01799).
"""

from collections.abc import Collection, Sequence
from copy import deepcopy
from threading import local

import torch
from torch import Tensor, nn
from torch.nn.grad import conv2d_weight

from pleura_shared.model.networks import CoDAFew

Layer = nn.Conv2d | nn.GroupNorm
Call = tuple[Layer, Tensor, Tensor]  # with its input and its output


class Trunk:
    """A copy of a network's trunk that notes each call of a layer that is `learning`. Threads may share it."""

    def __init__(self, network: CoDAFew, learning: Collection[nn.Parameter]) -> None:
        original = nn.Sequential(network.content, network.segmenter)
        self._copy, self._notes = deepcopy(original).requires_grad_(False), local()
        wanted = set(learning)
        self._originals: dict[Tensor, Tensor] = {
            copied: weight
            for copied, weight in zip(self._copy.parameters(), original.parameters(), strict=True)
            if weight in wanted
        }
        for layer in self._copy.modules():
            if isinstance(layer, Layer) and layer.weight in self._originals:
                layer.register_forward_hook(self._note)

    def __call__(self, films: Tensor) -> tuple[tuple[Tensor, ...], list[Call]]:
        """The features that the heads take, and what `gradients` needs."""
        calls: list[Call] = []
        self._notes.calls = calls
        features = self._copy(films)
        del self._notes.calls
        return features, calls

    def gradients(
        self, features: Sequence[Tensor], slopes: Sequence[Tensor], calls: list[Call]
    ) -> dict[Tensor, Tensor]:
        """By weight of the network, with a row for each film. `slopes` are the losses' gradients at the features."""
        at_outputs = torch.autograd.grad(features, [output for _, _, output in calls], slopes)
        found = {}
        for (layer, inputs, _), slope in zip(calls, at_outputs, strict=True):
            inputs = inputs.detach()
            rows = (
                _of_norm(layer, inputs, slope) if isinstance(layer, nn.GroupNorm) else _of_kernel(layer, inputs, slope)
            )
            found[self._originals[layer.weight]] = rows
            if layer.bias is not None:
                found[self._originals[layer.bias]] = slope.sum((2, 3))
        return found

    def _note(self, layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        if not output.requires_grad:  # nothing before it learns
            output.requires_grad_()
        self._notes.calls.append((layer, inputs[0], output))


def _of_norm(layer: nn.GroupNorm, inputs: Tensor, slope: Tensor) -> Tensor:
    return nn.functional.group_norm(inputs, layer.num_groups, eps=layer.eps).mul_(slope).sum((2, 3))


def _of_kernel(layer: nn.Conv2d, inputs: Tensor, slope: Tensor) -> Tensor:
    rows = [
        conv2d_weight(one, layer.weight.shape, own, layer.stride, layer.padding)
        for one, own in zip(inputs.split(1), slope.split(1), strict=True)
    ]
    return torch.stack(rows)
