"""How much each site's step counts, weight by weight. Under masks a site must apply this itself."""

from collections.abc import Callable, Collection, Sequence

import torch
from torch import Tensor

from pleura_shared.model.networks import CoDAFew


def vote(patients: int) -> int:
    """Small sites are noisy, so they count by their size. Beyond that, one large site's labels would dominate."""
    return min(patients, 200)


def selection(network: CoDAFew, chosen: Callable[[str], bool]) -> Tensor:
    """A boolean for each weight, by the name of its parameter."""
    names, sizes = zip(*((name, weight.numel()) for name, weight in network.named_parameters()), strict=True)
    return torch.tensor([chosen(name) for name in names]).repeat_interleave(torch.tensor(sizes))


def trained_by(network: CoDAFew, site: int, structures: Sequence[str], labelled: Collection[str]) -> Tensor:
    """A look belongs to its site, and a structure's head to the sites that label it."""
    unlabelled = tuple(f"heads.{i}." for i, name in enumerate(structures) if name not in labelled)
    return selection(
        network,
        lambda name: name.startswith(f"looks.{site}.") if is_site_style(name) else not name.startswith(unlabelled),
    )


def is_site_style(name: str) -> bool:
    return name.endswith((".style", ".mean_feature"))


def contribution(before: Tensor, after: Tensor, patients: int, trained: Tensor) -> Tensor:
    """A site's term in a round's sum. `after` is short if a site has been added since the step was taken."""
    return vote(patients) * trained * (torch.cat([after, before[len(after) :]]) - before)
