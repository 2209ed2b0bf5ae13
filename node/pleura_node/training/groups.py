"""Which weights learn in a round, and how a patient's clipping bound is shared among them."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

from torch import nn

from pleura_shared.model.networks import CoDAFew


class _Kind(NamedTuple):
    claim: float  # on the squared bound, against those of the round's other groups
    threshold: float
    speed: float  # the step for each unit of the bound, and so the size of the noise in these weights


# Patients' gradients agree most on the norms' gains and offsets, and noise hurts least there.
_NORMS = _Kind(0.85, 0.02, 0.5)
_HEADS = _Kind(0.09, 0.02, 0.25)
_NEW_HEADS = _Kind(0.4, 0.02, 1.0)
_KERNELS = _Kind(0.85, 0.05, 0.25)
_TRANSLATOR = _Kind(0.24, 0.5, 0.047)
_DISCRIMINATOR = _Kind(0.03, 1.0, 0.07)
_STYLE_CODE = _Kind(0.06, 0.6, 0.49)
_MEAN_FEATURE = _Kind(0.05, 1.0, 0.4)


@dataclass(frozen=True)
class Group:
    """Parameters that are clipped together."""

    parameters: list[nn.Parameter]
    share: float  # of the squared clipping bound; the shares add up to 1
    threshold: float  # the norm at which a patient's gradient fills that share
    rate: float  # how far one step moves when every patient fills it and all agree


def learning_groups(
    network: CoDAFew, site: int, heads: Collection[int], new_heads: Collection[int], *, translating: bool, kernels: bool
) -> tuple[list[Group], list[Group], list[Group]]:
    """Those that follow the segmenter's loss, the generator's, and the discriminator's."""
    own, position = network.site_style(site), network.segmenter.position.weight
    trunk = _parameters(network.content, network.segmenter)
    segmenter = [
        (_NORMS, [one for one in trunk if one.ndim == 1 or one is position]),
        (_HEADS, _parameters(*(network.heads[index] for index in heads))),
        (_NEW_HEADS, _parameters(*(network.heads[index] for index in new_heads))),
    ]
    generator = []
    discriminator = [(_STYLE_CODE, [own.style])]
    if kernels:
        segmenter += [(_KERNELS, [one for one in trunk if one.ndim > 1 and one is not position])]
    if translating:
        judges = [network.site_style(index).head for index in range(len(network.looks))]
        generator += [(_TRANSLATOR, _parameters(network.style, network.decoder))]
        discriminator += [(_DISCRIMINATOR, _parameters(network.discriminator, *judges))]
        discriminator += [(_MEAN_FEATURE, [own.mean_feature])]

    claims = sum(kind.claim for kind, parameters in segmenter + generator + discriminator if parameters)

    def groups(chosen: list[tuple[_Kind, list[nn.Parameter]]]) -> list[Group]:
        return [
            Group(parameters, kind.claim / claims, kind.threshold, kind.speed * math.sqrt(kind.claim / claims))
            for kind, parameters in chosen
            if parameters
        ]

    return groups(segmenter), groups(generator), groups(discriminator)


def _parameters(*modules: nn.Module) -> list[nn.Parameter]:
    return [parameter for module in modules for parameter in module.parameters()]
