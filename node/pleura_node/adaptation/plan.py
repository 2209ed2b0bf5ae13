"""Where each structure's adaptation begins, and how far it may move. Fits are Jaccard indices, from 0 to 1."""

from dataclasses import dataclass

import numpy as np

from pleura_node.datasets.agreement import Fits, fits_of
from pleura_node.segmentation.predictor import Predictor
from pleura_node.training.example import Example
from pleura_shared.device import best_device
from pleura_shared.model.file import Model
from pleura_shared.model.networks import CoDAFew
from pleura_shared.structures import structure

_OWN_HEAD_LEAD = 0.04  # another head must fit one film better by this much, for a site's labels vary too
_WORTH_BORROWING = 0.4  # a new structure starts afresh unless a head fits it so well
_OTHER_CONVENTION = 0.12  # a shortfall this large is no accident
_SHORTFALLS_OF_ONE, _SHARES_OF_ONE = (0, 0.03, 0.15, 0.25), (0.2, 0.1, 0.1, 0.7)
_ALIKE = 0.2  # shares within this range are served by one network


@dataclass(frozen=True)
class Beginning:
    head: str | None  # the structure whose head it starts from; None for a fresh one
    share: float  # of the way to the tuned weights

    def in_words(self) -> str:
        return f"It began from {f'the head of the {self.head}' if self.head else 'a fresh head'}."


@dataclass(frozen=True)
class Group:
    """Structures that are adapted in one network."""

    network: CoDAFew  # untrained, with each structure's head set to the one that it begins from
    structures: tuple[str, ...]  # all that the network has a head for
    beginnings: dict[str, Beginning]

    @property
    def heads(self) -> dict[str, int]:
        return {name: self.structures.index(name) for name in self.beginnings}

    @property
    def share(self) -> float:
        return min(one.share for one in self.beginnings.values())

    def succeeding(self, model: Model, network: CoDAFew, labelled: int, others: int = 0) -> Model:
        """The model in which `network` draws these structures, after so many films. The rest are drawn as they were."""
        names = list(self.heads)
        return model.succeeded_by(
            network,
            "adapted",
            f"Adapted for {', '.join(names)} to {labelled} labelled and {others} other films, with TVGTANet.",
            structures=self.structures,
            sites=model.card.sites,
            labelled=names if labelled else (),
            taught=names,
        )

    def begins_as(self, other: "Group") -> bool:
        """Whether both train the same structures from the same weights."""
        first, second = ({name: one.head for name, one in group.beginnings.items()} for group in (self, other))
        return self.structures == other.structures and first == second


def share_for(films: int) -> float:
    """How far to move towards weights that were trained on so many films. A few teach mostly their own quirks."""
    return films / (films + 4)


def begin(name: str, fits: Fits) -> Beginning:
    """From the head that fits best. It moves further if even that one falls short, as with another convention.

    An odd label falls short too, so the better films decide. A lone film that falls a little short is more often odd
    than typical, and is trusted less. A new structure has nothing to lose.
    """
    medians = {head: float(np.median(own)) for head, own in fits.items()}
    films = max(map(len, fits.values()))
    head = max(medians, key=lambda head: medians[head] + (head == name) * _OWN_HEAD_LEAD / films)
    if name not in fits and medians[head] < _WORTH_BORROWING:
        return Beginning(None, 1.0)
    shortfall = max(0, structure(head).usual_fit - float(np.quantile(fits[head], 0.75, method="higher")))
    if films == 1 and name in fits:
        return Beginning(head, float(np.interp(shortfall, _SHORTFALLS_OF_ONE, _SHARES_OF_ONE)))
    return Beginning(head, min(1.0, share_for(films) + shortfall / _OTHER_CONVENTION))


def plan(start: Model, labelled: list[Example]) -> list[Group]:
    """Structures that must move far get a network of their own, so that they do not drag the others along.

    Without labels, the plan is for all the structures on which a harm could be measured.
    """
    beginnings = {name: begin(name, fits) for name, fits in sorted(fits_of(Predictor(start), labelled).items())}
    if not labelled:
        beginnings = {name: Beginning(name, 0) for name in start.card.structures if name not in start.card.unmeasured()}
    structures = tuple(dict.fromkeys([*start.card.structures, *beginnings]))
    members: dict[tuple[CoDAFew, float], dict[str, Beginning]] = {}
    for name, one in sorted(beginnings.items(), key=lambda item: item[1].share):
        source = start.network_for(one.head) if one.head else start.network
        alike = (key for key in members if key[0] is source and one.share - key[1] < _ALIKE)
        members.setdefault(next(alike, (source, one.share)), {})[name] = one
    return [_group(start, source, structures, own) for (source, _), own in members.items()]


def _group(start: Model, source: CoDAFew, structures: tuple[str, ...], beginnings: dict[str, Beginning]) -> Group:
    network = start.grown(structures, start.card.sites, source).to(best_device())
    lent = dict(zip(structures, source.heads, strict=False))
    for name, one in beginnings.items():
        if one.head:
            network.heads[structures.index(name)].load_state_dict(lent[one.head].state_dict())
    return Group(network, structures, beginnings)
