"""TVGTANet's losses for one level, with the weights of its authors' code.

A and B are two aligned views of the same films: A is sheared after the backbone, and B before it.
Features are (films, rows, columns, channels), and masks (films, structures, rows, columns).
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from pleura_node.tvgtanet.adapter import Adapter

VIEWS = 2
_TEMPERATURE = 0.5
_CHUNK = 256  # rows of the dense loss at a time, which keeps them in the processor's cache


@dataclass(frozen=True)
class Level:
    """Some films at one level of the backbone. In `a`, `b` and `sheared_masks`, one view follows the other."""

    plain: Tensor
    a: Tensor
    b: Tensor
    pseudo_labels: Tensor
    masks: Tensor
    sheared_masks: Tensor
    labelled: Tensor  # (films, structures)


def level_loss(adapter: Adapter, level: Level, clip_trust: Tensor, anchors: int | None) -> Tensor:
    """A query is a `Level` with nothing labelled, and gets only the dense and pseudo-label terms."""
    raw_b, rough = adapter(level.b), adapter.classify(adapter(level.plain))
    a, b = functional.normalize(adapter(level.a), dim=-1), functional.normalize(raw_b, dim=-1)
    loss = dense_loss(a, b, anchors) + _entropy(rough, level.pseudo_labels, clip_trust.expand_as(level.labelled))
    if not level.labelled.any():
        return loss
    labelled = level.labelled.repeat(VIEWS, 1)
    loss += _entropy(rough, level.masks, level.labelled) + _entropy(
        adapter.classify(raw_b), level.sheared_masks, labelled
    )
    inside, outside = (mask * labelled[..., None, None] for mask in (level.sheared_masks, 1 - level.sheared_masks))
    loss += 2 * prototype_loss(a, b, inside, outside) + 1.5 * statistics_loss(a, b)
    for cell in zip(_quadrants(a, 1), _quadrants(b, 1), _quadrants(inside, 2), _quadrants(outside, 2), strict=True):
        loss += prototype_loss(*cell) + 0.5 * statistics_loss(*cell[:2])
    return loss


def dense_loss(a: Tensor, b: Tensor, anchors: int | None = None) -> Tensor:
    """InfoNCE: each position of A should match the same position of B, and no other.

    With `anchors`, so many random positions stand for all, which gives the same loss in expectation.
    """
    a, b = a.flatten(1, 2), b.flatten(1, 2)
    drawn = torch.randperm(a.shape[1], device=a.device)[:anchors]
    sums = [
        functional.cross_entropy(
            ((a[:, rows] / _TEMPERATURE) @ b.mT).flatten(0, 1), rows.repeat(len(a)), reduction="sum"
        )
        for rows in drawn.split(_CHUNK)
    ]
    return torch.stack(sums).sum() / (len(a) * len(drawn))


def prototype_loss(a: Tensor, b: Tensor, inside: Tensor, outside: Tensor) -> Tensor:
    """A's foreground should be nearer to B's foreground than to B's background. Summed over structures."""

    def prototype(features: Tensor, weights: Tensor) -> Tensor:
        sums = (weights.flatten(2) @ features.flatten(1, 2)).unflatten(0, (VIEWS, -1)).sum(1)
        return functional.normalize(sums, dim=-1)  # a cosine does not need the mean's divisor

    def present(weights: Tensor) -> Tensor:
        return weights.unflatten(0, (VIEWS, -1)).sum((1, 3, 4)) > 0

    margin = (prototype(a, inside) * (prototype(b, outside) - prototype(b, inside))).sum(-1)
    return (functional.softplus(margin) * (present(inside) & present(outside))).mean(0).sum()


def statistics_loss(a: Tensor, b: Tensor) -> Tensor:
    (mean_a, variance_a), (mean_b, variance_b) = _moments(a), _moments(b)
    return (mean_a - mean_b).abs().mean() + (variance_a - variance_b).abs().mean()


def _moments(features: Tensor) -> tuple[Tensor, Tensor]:
    """As `var_mean` over positions, which is several times slower."""
    count, mean = features.shape[1] * features.shape[2], features.mean((1, 2))
    return mean, (features.square().mean((1, 2)) - mean.square()) * count / (count - 1)


def _entropy(log_odds: Tensor, masks: Tensor, weights: Tensor) -> Tensor:
    whole = (masks > 0.999).float()  # as in the authors' code, a cell is foreground only if all of it is
    by_film = functional.binary_cross_entropy_with_logits(log_odds, whole, reduction="none").mean((2, 3))
    return ((by_film * weights).sum(0) / (weights > 0).sum(0).clamp(min=1)).sum()


def _quadrants(maps: Tensor, row_axis: int) -> list[Tensor]:
    return [cell for half in maps.chunk(2, row_axis) for cell in half.chunk(2, row_axis + 1)]
