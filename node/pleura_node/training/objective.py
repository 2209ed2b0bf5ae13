"""CoDA-Few's three losses for one patient, as one gradient.

The paper takes a step for each loss, on batches from two sites. Here the other site is present only as its
`SiteStyle`, and the losses share one step, so a patient is clipped and noised once.
"""

from collections.abc import Collection
from typing import NamedTuple

import torch
from torch import Tensor

from pleura_node.training.augmentation import View
from pleura_node.training.example import Example
from pleura_node.training.groups import Group, learning_groups
from pleura_node.training.teacher import Teacher
from pleura_shared.model.losses import LOSS_SIDE, discriminator_loss, site_style_loss, supervised_loss
from pleura_shared.model.networks import CoDAFew, resize
from pleura_shared.model.weights import flatten
from pleura_shared.structures import structure

TAUGHT = 0.1  # the weight of the teacher's structures beside a film's labels
RECONSTRUCTION = 1.0
ADVERSARIAL = 0.005  # a discriminator trained under noise is a weak teacher
FEATURE_MATCHING = 0.05


class Targets(NamedTuple):
    """What one film teaches, with an entry for each of the objective's heads."""

    masks: Tensor  # (heads, LOSS_SIDE, LOSS_SIDE), from 0 to 1
    weights: Tensor
    labelled: Tensor  # 1 for a label, and 0 for the teacher's mask

    def loss(self, logits: Tensor, view: View) -> Tensor:
        masks = view.moved(self.masks)
        weights, labelled = self.weights.to(logits.device), self.labelled.to(logits.device)
        return supervised_loss(logits, masks[None].to(logits.device), weights, cross_entropy=labelled)


class Objective:
    """`groups` are the parameters that learn in this round. Only the labels of `declared` structures are used."""

    def __init__(
        self,
        network: CoDAFew,
        structures: tuple[str, ...],
        declared: Collection[str],
        teacher: Teacher,
        site: int,
        *,
        translating: bool,
        kernels: bool = False,
    ) -> None:
        self.network, self.teacher, self.site = network, teacher, site
        self.translating, self.kernels = translating, kernels
        self.declared = [name for name in structures if name in declared]
        self.others = [other for other in range(len(network.looks)) if other != site] or [site]
        self._names = [name for name in structures if name in declared or name in teacher.structures]
        self._taught = [name for name in self._names if name in teacher.structures]
        self.heads = [structures.index(name) for name in self._names]
        known = [structures.index(name) for name in self.declared if name in teacher.structures]
        new = [structures.index(name) for name in self.declared if name not in teacher.structures]
        self._generator, self._discriminator = learning_groups(
            network, site, known, new, translating=translating, kernels=kernels
        )
        self.groups = self._generator + self._discriminator

    def gradient(self, example: Example, seed: int) -> list[Tensor]:
        """One flat gradient for each group. It depends on nothing but public weights, this film and the seed."""
        generator, discriminator = self.losses(example, seed)
        return _gradients(generator, self._generator) + _gradients(discriminator, self._discriminator)

    def targets(self, example: Example) -> Targets:
        """The teacher is asked whatever labels the film has, so that every film takes about as long."""
        taught = dict(zip(self._taught, self.teacher.masks(example.image, self._taught, LOSS_SIDE), strict=True))
        labels = {name: example.masks[name] for name in self.declared if name in example.masks}
        masks, weights = torch.zeros(len(self._names), LOSS_SIDE, LOSS_SIDE), torch.zeros(len(self._names))
        for index, name in enumerate(self._names):
            if name in labels:
                masks[index], weights[index] = resize(labels[name][None, None], LOSS_SIDE), structure(name).loss_weight
            elif name in taught:
                share = structure(name).pretraining_weight ** 0.5
                masks[index], weights[index] = taught[name], share * (TAUGHT if labels else 1)
        return Targets(masks, weights, torch.tensor([float(name in labels) for name in self._names]))

    def losses(self, example: Example, seed: int) -> tuple[Tensor, Tensor]:
        """What the generator and segmenter minimise, and what the discriminator and this site's style do."""
        network, here, there = self.network, self.site, self.others[seed % len(self.others)]
        targets, device = self.targets(example), self.teacher.device
        view = View(seed, hard=not targets.labelled.any())  # on an easy view, the student already agrees
        supervised = targets.loss(network(view.film(example.image)[None].to(device), self.heads), view)
        film = network.at_own_size(example.image[None].to(device))
        with torch.set_grad_enabled(self.translating):
            style = network.style(film)
        own, other = network.site_style(here), network.site_style(there)
        if not self.translating:
            return supervised, site_style_loss(network, here, style, own.mean_feature[None])

        with torch.no_grad():  # the encoder's share of the clipping bound is kept for segmentation
            content = network.content(film).repeat(2, 1, 1, 1)
            real_feature = network.discriminator(film).mean((2, 3))
        drawn = network.decoder(content, torch.cat([style, other.style[None]]))
        rebuilt, translated = drawn.split(1)
        features = network.discriminator(drawn)
        scores = own.head(features[:1]) + other.head(features[1:])
        wanted = torch.cat([real_feature, other.mean_feature[None]])
        generator = (
            RECONSTRUCTION * (rebuilt - film).abs().mean()
            - ADVERSARIAL * scores.mean() / 2
            + FEATURE_MATCHING * (features.mean((2, 3)) - wanted).abs().mean(1).sum()
        )
        own_style = site_style_loss(network, here, style, real_feature)
        return supervised + generator, discriminator_loss(network, film, here, translated, there) + own_style


def _gradients(loss: Tensor, groups: list[Group]) -> list[Tensor]:
    parameters = [parameter for group in groups for parameter in group.parameters]
    found = iter(torch.autograd.grad(loss, parameters, materialize_grads=True))
    return [flatten(next(found) for _ in group.parameters) for group in groups]
