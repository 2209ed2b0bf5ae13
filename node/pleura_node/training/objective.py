"""CoDA-Few's three losses for one patient, as one gradient.

The paper takes a step for each loss, on batches from two sites. Here the other site is present only as its
`SiteStyle`, and the losses share one step, so a patient is clipped and noised once.
"""

from collections.abc import Collection, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from pleura_node.training.augmentation import View
from pleura_node.training.example import Example
from pleura_node.training.groups import Group, learning_groups
from pleura_node.training.per_patient import PerPatient
from pleura_node.training.teacher import Teacher
from pleura_shared.model.losses import LOSS_SIDE, discriminator_loss, site_style_loss, supervised_loss
from pleura_shared.model.networks import CoDAFew, resize
from pleura_shared.model.weights import flatten
from pleura_shared.structures import structure

TAUGHT = 0.1  # the weight of the teacher's structures beside a film's labels
RECONSTRUCTION = 1.0
ADVERSARIAL = 0.005  # a discriminator trained under noise is a weak teacher
FEATURE_MATCHING = 0.05


class Lesson(NamedTuple):
    """A view of one film, and what it teaches, with an entry for each of the objective's heads."""

    film: Tensor
    masks: Tensor  # (heads, LOSS_SIDE, LOSS_SIDE), from 0 to 1
    weights: Tensor
    labelled: Tensor  # 1 for a label, and 0 for the teacher's mask

    def loss(self, logits: Tensor) -> Tensor:
        return supervised_loss(logits, self.masks[None], self.weights, cross_entropy=self.labelled)


class Objective:
    """For one step from the present weights, of which `groups` learn. Only `declared` labels are used."""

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
        self._segmenter, self._generator, self._discriminator = learning_groups(
            network, site, known, new, translating=translating, kernels=kernels
        )
        self.groups = self._segmenter + self._generator + self._discriminator

    @cached_property
    def _per_patient(self) -> PerPatient:
        return PerPatient(self.network, self.heads, [weight for one in self._segmenter for weight in one.parameters])

    def gradients(self, examples: Sequence[Example], seeds: Sequence[int]) -> list[list[Tensor]]:
        """For each film, one flat gradient a group. It depends only on public weights, that film and its seed."""
        found = self._segmenter_gradients(examples, seeds)
        for own, (generator, discriminator) in zip(found, self.translator_losses(examples, seeds), strict=True):
            own += _gradients(generator, self._generator) + _gradients(discriminator, self._discriminator)
        return found

    def lessons(self, examples: Sequence[Example], seeds: Sequence[int]) -> list[Lesson]:
        """The teacher is asked whatever labels a film has, so that every film takes about as long."""
        answers = self.teacher.sharpened(torch.stack([example.image for example in examples]), self._taught)
        return [self._lesson(*one) for one in zip(examples, answers, seeds, strict=True)]

    def _lesson(self, example: Example, answer: Tensor, seed: int) -> Lesson:
        taught = dict(zip(self._taught, resize(answer[None], LOSS_SIDE)[0].sigmoid_(), strict=True))
        labels = {name: example.masks[name] for name in self.declared if name in example.masks}
        masks, weights = torch.zeros(len(self._names), LOSS_SIDE, LOSS_SIDE), []
        for mask, name in zip(masks, self._names, strict=True):
            if name in labels:
                mask[:] = resize(labels[name][None, None], LOSS_SIDE)[0, 0]
                weights.append(structure(name).loss_weight)
            elif name in taught:
                mask[:] = taught[name]
                weights.append(structure(name).pretraining_weight ** 0.5 * (TAUGHT if labels else 1))
            else:
                weights.append(0.0)
        view = View(seed, hard=not labels)  # on an easy view, the student already agrees with its teacher
        labelled = torch.tensor([float(name in labels) for name in self._names])
        parts = view.film(example.image), view.moved(masks), torch.tensor(weights), labelled
        return Lesson(*(part.to(self.teacher.device) for part in parts))

    def _segmenter_gradients(self, examples: Sequence[Example], seeds: Sequence[int]) -> list[list[Tensor]]:
        lessons = self.lessons(examples, seeds)
        rows = self._per_patient.gradients(torch.stack([one.film for one in lessons]), [one.loss for one in lessons])
        flat = [torch.cat([rows[weight].flatten(1) for weight in group.parameters], 1) for group in self._segmenter]
        return [list(own) for own in zip(*flat, strict=True)]

    def translator_losses(
        self, examples: Sequence[Example], seeds: Sequence[int]
    ) -> Iterator[tuple[Tensor | None, Tensor]]:
        """For each film: what the generator minimises, if it learns; and what the discriminator and the style do."""
        network = self.network
        films = network.at_own_size(torch.stack([example.image for example in examples]).to(self.teacher.device))
        if self.translating:
            return map(self._translation_losses, films.split(1), seeds)
        with torch.no_grad():
            styles = network.style(films)
        unchanged = network.site_style(self.site).mean_feature[None]
        return ((None, site_style_loss(network, self.site, style, unchanged)) for style in styles.split(1))

    def _translation_losses(self, film: Tensor, seed: int) -> tuple[Tensor, Tensor]:
        network, here, there = self.network, self.site, self.others[seed % len(self.others)]
        style, own, other = network.style(film), network.site_style(here), network.site_style(there)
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
        return generator, discriminator_loss(network, film, here, translated, there) + own_style


def _gradients(loss: Tensor | None, groups: list[Group]) -> list[Tensor]:
    if loss is None:
        return []
    parameters = [parameter for group in groups for parameter in group.parameters]
    found = iter(torch.autograd.grad(loss, parameters, materialize_grads=True))
    return [flatten(next(found) for _ in group.parameters) for group in groups]
