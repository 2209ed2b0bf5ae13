"""Each patient's own gradient of the segmenter, from one pass over a batch.

The network treats each film of a batch alike and apart. So a layer's input and the gradient at its output, row by row,
give what a pass over that film alone would (Goodfellow, arXiv:1510.01799).
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from copy import deepcopy
from threading import local
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.grad import conv2d_weight

from pleura_shared.model.networks import CoDAFew, StructureHead, joined

Layer = nn.Conv2d | nn.GroupNorm
Loss = Callable[[Tensor], Tensor]  # of one film's logits


class PerPatient:
    """A copy of a network that notes each call of a layer that is `learning`. Threads may share it."""

    def __init__(self, network: CoDAFew, heads: Sequence[int], learning: Collection[nn.Parameter]) -> None:
        self._copy, self._heads, self._notes = deepcopy(network).requires_grad_(False), heads, local()
        wanted = set(learning)
        self._originals: dict[Tensor, Tensor] = {
            copied: weight
            for copied, weight in zip(self._copy.parameters(), network.parameters(), strict=True)
            if weight in wanted
        }
        for layer in self._copy.modules():
            if isinstance(layer, Layer) and layer.weight in self._originals:
                layer.register_forward_hook(self._note)

    def gradients(self, films: Tensor, losses: Sequence[Loss]) -> dict[Tensor, Tensor]:
        """By weight of the network, with a row for each film."""
        calls: list[tuple[Layer, Tensor, Tensor]] = []  # each with its input and its output
        self._notes.calls = calls
        fine, coarse = self._copy.segmenter(self._copy.content(self._copy.at_own_size(films)))
        del self._notes.calls
        detail, context = self._copy.head_maps(fine, coarse, self._heads)
        logits = joined(detail, context)
        at_logits = torch.cat([_slope(loss, row) for loss, row in zip(losses, logits.split(1), strict=True)])
        outputs = [detail, context, *(output for _, _, output in calls)]
        at_detail, at_context, *slopes = torch.autograd.grad(logits, outputs, at_logits)

        found: dict[Tensor, Tensor] = {}
        for (layer, inputs, _), slope in zip(calls, slopes, strict=True):
            found |= self._of_layers([layer], inputs, slope)
        heads = [cast(StructureHead, self._copy.heads[index]) for index in self._heads]
        if places := [place for place, head in enumerate(heads) if head.fine.weight in self._originals]:
            found |= self._of_layers([heads[place].fine for place in places], fine, at_detail[:, places])
            found |= self._of_layers([heads[place].coarse for place in places], coarse, at_context[:, places])
        return found

    @torch.no_grad()
    def _of_layers(self, layers: list[Layer], inputs: Tensor, slope: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """They are alike, and have run as one."""
        first = layers[0]
        weights = (
            _of_norm(first, inputs, slope) if isinstance(first, nn.GroupNorm) else _of_kernel(first, inputs, slope)
        )
        for layer, rows, own in zip(layers, weights.chunk(len(layers), 1), slope.chunk(len(layers), 1), strict=True):
            yield self._originals[layer.weight], rows
            if layer.bias is not None:
                yield self._originals[layer.bias], own.sum((2, 3))

    def _note(self, layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        if not output.requires_grad:  # nothing before it learns
            output.requires_grad_()
        self._notes.calls.append((layer, inputs[0], output))


def _slope(loss: Loss, logits: Tensor) -> Tensor:
    """One film at a time, which stays in the processor's cache."""
    logits = logits.detach().requires_grad_()
    return torch.autograd.grad(loss(logits), logits)[0]


def _of_norm(layer: nn.GroupNorm, inputs: Tensor, slope: Tensor) -> Tensor:
    return functional.group_norm(inputs, layer.num_groups, eps=layer.eps).mul_(slope).sum((2, 3))


def _of_kernel(layer: nn.Conv2d, inputs: Tensor, slope: Tensor) -> Tensor:
    """As the gradient of one convolution that has a group of channels for each film."""
    films, outputs = slope.shape[:2]
    shape = films * outputs, *layer.weight.shape[1:]
    rows = conv2d_weight(_side_by_side(inputs), shape, _side_by_side(slope), layer.stride, layer.padding, groups=films)
    return rows.unflatten(0, (films, outputs))


def _side_by_side(maps: Tensor) -> Tensor:
    """(1, films * channels, rows, columns), with the channels last in memory."""
    return maps.permute(2, 3, 0, 1).flatten(2)[None].permute(0, 3, 1, 2)
