"""CoDA-Few's three losses for one patient, as one gradient.

The paper takes a step for each loss, on batches from two sites. Here the other site is present only as its
`SiteStyle`, and the losses share one step, so a patient is clipped and noised once.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from pleura_node.training.augmentation import augment
from pleura_node.training.example import Example
from pleura_shared.model.losses import discriminator_loss, site_style_loss, supervised_loss
from pleura_shared.model.networks import CoDAFew
from pleura_shared.model.weights import flatten
from pleura_shared.structures import structure

TRANSLATED = 0.5
RECONSTRUCTION = 1.0
ADVERSARIAL = 0.005  # a discriminator trained under noise is a weak teacher
FEATURE_MATCHING = 0.05

# Each group's share, threshold and rate.
_SEGMENTER_ALONE = (0.94, 0.1, 0.25)
_SEGMENTER = (0.7, 0.1, 0.25)
_TRANSLATOR = (0.18, 0.5, 0.02)
_DISCRIMINATOR = (0.02, 1.0, 0.01)
_STYLE_CODE = (0.06, 0.6, 0.12)
_MEAN_FEATURE = (0.04, 1.0, 0.08)


@dataclass(frozen=True)
class Group:
    """Parameters that are clipped together."""

    parameters: list[nn.Parameter]
    share: float  # of the squared clipping bound; the shares add up to 1
    threshold: float  # the norm at which a patient's gradient fills that share
    rate: float  # how far one step moves when every patient fills it and all agree


class Objective:
    """`groups` are the parameters that learn in this round. The translator's are among them if `translating`."""

    def __init__(self, network: CoDAFew, structures: tuple[str, ...], site: int, *, translating: bool) -> None:
        self.network, self.structures, self.site, self.translating = network, structures, site, translating
        sites = range(len(network.looks))
        self.others = [other for other in sites if other != site] or [site]
        own = network.site_style(site)
        segmenter = _parameters(network.content, network.segmenter, network.heads)
        self._generator = [Group(segmenter, *(_SEGMENTER if translating else _SEGMENTER_ALONE))]
        self._discriminator = [Group([own.style], *_STYLE_CODE)]
        if translating:
            discriminator = _parameters(network.discriminator, *(network.site_style(i).head for i in sites))
            self._generator += [Group(_parameters(network.style, network.decoder), *_TRANSLATOR)]
            self._discriminator += [Group(discriminator, *_DISCRIMINATOR), Group([own.mean_feature], *_MEAN_FEATURE)]
        self.groups = self._generator + self._discriminator

    def gradient(self, example: Example, seed: int) -> list[Tensor]:
        """One flat gradient for each group. It depends on nothing but the weights, this film and the seed."""
        generator, discriminator = self.losses(example, seed)
        return _gradients(generator, self._generator) + _gradients(discriminator, self._discriminator)

    def losses(self, example: Example, seed: int) -> tuple[Tensor, Tensor]:
        """What the generator and segmenter minimise, and what the discriminator and this site's style do."""
        network, here, there = self.network, self.site, self.others[seed % len(self.others)]
        device = network.site_style(here).style.device
        heads = [i for i, name in enumerate(self.structures) if name in example.masks] or [0]  # which then weighs 0
        names = tuple(self.structures[i] for i in heads)
        weights = (example.labelled(names) * torch.tensor([structure(name).loss_weight for name in names])).to(device)
        planes = example.planes(names)
        plain = network.at_own_size(planes[None].to(device))
        varied = network.at_own_size(augment(planes, seed)[None].to(device))
        film = plain[:, :1]

        style, real_feature = network.style(film), network.discriminator(film).detach().mean((2, 3))
        supervised = supervised_loss(network(varied[:, :1], heads), varied[:, 1:], weights, robust=True)
        own_style = site_style_loss(network, here, style, real_feature)
        if not self.translating:
            return supervised, own_style

        own, other = network.site_style(here), network.site_style(there)
        with torch.no_grad():  # the encoder's share of the clipping bound is kept for segmentation
            content = network.content(film).repeat(2, 1, 1, 1)
        drawn = network.decoder(content, torch.cat([style, other.style[None]]))
        rebuilt, translated = drawn.split(1)
        features = network.discriminator(drawn)
        scores = own.head(features[:1]) + other.head(features[1:])
        wanted = torch.cat([real_feature, other.mean_feature[None]])
        generator = (
            TRANSLATED * supervised_loss(network(translated, heads), plain[:, 1:], weights, robust=True)
            + RECONSTRUCTION * (rebuilt - film).abs().mean()
            - ADVERSARIAL * scores.mean() / 2
            + FEATURE_MATCHING * (features.mean((2, 3)) - wanted).abs().mean(1).sum()
        )
        return supervised + generator, discriminator_loss(network, film, here, translated, there) + own_style


def _parameters(*modules: nn.Module) -> list[nn.Parameter]:
    return [parameter for module in modules for parameter in module.parameters()]


def _gradients(loss: Tensor, groups: list[Group]) -> list[Tensor]:
    parameters = [parameter for group in groups for parameter in group.parameters]
    found = iter(torch.autograd.grad(loss, parameters, materialize_grads=True))
    return [flatten(next(found) for _ in group.parameters) for group in groups]
