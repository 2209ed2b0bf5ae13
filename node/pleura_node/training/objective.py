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
        self.others = [other for other in range(len(network.looks)) if other != site] or [site]
        self._weights = torch.tensor([structure(name).loss_weight for name in structures])
        look = network.site_style(site)
        segmentation = _parameters(network.content, network.segmenter, network.heads)
        self._generating = [Group(segmentation, 0.7 if translating else 0.94, threshold=0.1, rate=0.25)]
        self._judging = [Group([look.style], 0.06, threshold=0.6, rate=0.12)]
        if translating:
            judges = _parameters(
                network.discriminator, *(network.site_style(i).head for i in range(len(network.looks)))
            )
            self._generating += [Group(_parameters(network.style, network.decoder), 0.18, threshold=0.5, rate=0.02)]
            self._judging += [
                Group(judges, 0.02, threshold=1.0, rate=0.01),
                Group([look.mean_feature], 0.04, threshold=1.0, rate=0.08),
            ]
        self.groups = self._generating + self._judging

    def gradient(self, example: Example, seed: int) -> list[Tensor]:
        """One flat gradient for each group. It depends on nothing but the weights, this film and the seed."""
        generator_loss, judge_loss = self.losses(example, seed)
        return _gradients(generator_loss, self._generating) + _gradients(judge_loss, self._judging)

    def losses(self, example: Example, seed: int) -> tuple[Tensor, Tensor]:
        """What the generator and segmenter minimise, and what the discriminator and this site's look do."""
        network, here, there = self.network, self.site, self.others[seed % len(self.others)]
        device = network.site_style(here).style.device
        planes, weights = (
            example.planes(self.structures),
            (example.labelled(self.structures) * self._weights).to(device),
        )
        plain, varied = (network.at_own_size(one[None].to(device)) for one in (planes, augment(planes, seed)))
        film = plain[:, :1]

        style, real_feature = network.style(film), network.discriminator(film).detach().mean((2, 3))
        supervised = supervised_loss(network(varied[:, :1]), varied[:, 1:], weights, robust=True)
        own_style = site_style_loss(network, here, style, real_feature)
        if not self.translating:
            return supervised, own_style

        with torch.no_grad():  # the encoder's share of the clipping bound is kept for segmentation
            content = network.content(film).repeat(2, 1, 1, 1)
        drawn = network.decoder(content, torch.cat([style, network.site_style(there).style[None]]))
        rebuilt, translated = drawn.split(1)
        features = network.discriminator(drawn)
        scores = network.site_style(here).head(features[:1]) + network.site_style(there).head(features[1:])
        wanted = torch.cat([real_feature, network.site_style(there).mean_feature[None]])
        generator = (
            TRANSLATED * supervised_loss(network(translated), plain[:, 1:], weights, robust=True)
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
