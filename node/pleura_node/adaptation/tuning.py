"""Training the compact network further, on a few of a hospital's films."""

import copy
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch

from pleura_node.adaptation.plan import Group
from pleura_node.training.augmentation import augment
from pleura_node.training.example import Example
from pleura_shared.device import best_device
from pleura_shared.model.losses import supervised_loss
from pleura_shared.model.networks import CoDAFew
from pleura_shared.progress import track

_FRESH_HEAD_SPEED = 10
_WARM_UP = 1 / 12  # of the steps


@dataclass(frozen=True)
class Stage:
    label: str
    learning_rate: float
    first_steps: int
    steps_a_film: int
    max_steps: int
    cross_entropy: float = 1  # its weight beside the Dice loss

    def steps(self, films: int) -> int:
        return min(self.max_steps, self.first_steps + self.steps_a_film * films)


TUNING = Stage("Tuning", 2.5e-3, first_steps=64, steps_a_film=6, max_steps=300)


@dataclass(frozen=True)
class Tuning:
    """A group's network, trained all the way to some of the labels."""

    group: Group
    fitted: CoDAFew

    def network(self, others: Iterable["Tuning"] = ()) -> CoDAFew:
        """Moved the group's share of the way to the mean of this and those `others` that began alike.

        Much of a tuning's move is the chance of its views and films, which cancels in the mean.
        """
        mean, alike = self.fitted, [one.fitted for one in others if one.group.begins_as(self.group)]
        for count, other in enumerate(alike, 2):
            mean = blend(mean, other, 1 / count)
        return blend(self.group.network, mean, self.group.share)


def tune(group: Group, labelled: list[Example]) -> Tuning:
    if not labelled:
        return Tuning(group, group.network)
    fresh = [name for name, one in group.beginnings.items() if one.head is None]
    return Tuning(group, train(group.network, group.heads, TUNING, [(labelled, 4)], fresh))


def train(
    network: CoDAFew,
    heads: dict[str, int],
    stage: Stage,
    sources: list[tuple[list[Example], int]],
    fresh: Collection[str] = (),
) -> CoDAFew:
    """A copy, trained on hard views. Each step takes so many films from each source; the first sets its length.

    The content encoder stays as it is. That fits as well, in four fifths of the time.
    """
    trained, structures, device = copy.deepcopy(network), tuple(heads), best_device()
    sources = [([film for film in films if film.masks.keys() & heads], count) for films, count in sources]
    streams, steps = [(_shuffled(films), count) for films, count in sources if films], stage.steps(len(sources[0][0]))
    groups: list[dict[str, Any]] = [{"params": list(trained.segmenter.parameters())}]
    for name, head in heads.items():
        speed = _FRESH_HEAD_SPEED if name in fresh else 1
        groups.append({"params": list(trained.heads[head].parameters()), "lr": speed * stage.learning_rate})
    optimizer = torch.optim.Adam(groups, stage.learning_rate, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / (_WARM_UP * steps), 1 - step / steps)
    )
    for _ in track(range(steps), stage.label, steps):
        drawn = [film for stream, count in streams for film in islice(stream, count)]
        views = [augment(one.planes(structures), int(torch.randint(2**31, ())), hard=True) for one in drawn]
        films, masks = torch.stack(views).to(device).split([1, len(structures)], 1)
        labelled = torch.stack([one.labelled(structures) for one in drawn]).to(device)
        with torch.no_grad():
            content = trained.content(trained.at_own_size(films))
        optimizer.zero_grad()
        logits = trained.logits(content, list(heads.values()))
        supervised_loss(logits, masks, labelled, cross_entropy=stage.cross_entropy).backward()
        torch.nn.utils.clip_grad_norm_(trained.parameters(), 1.0, foreach=True)
        optimizer.step()
        schedule.step()
    return trained


def blend(original: CoDAFew, tuned: CoDAFew, share: float) -> CoDAFew:
    """The network that lies `share` of the way from the original's weights to the tuned ones."""
    blended = copy.deepcopy(original)
    with torch.no_grad():
        for weight, target in zip(blended.parameters(), tuned.parameters(), strict=True):
            weight.lerp_(target, share)
    return blended


def _shuffled(films: list[Example]) -> Iterator[Example]:
    """Without end, and each film as often as any other."""
    while True:
        yield from (films[index] for index in torch.randperm(len(films)))
