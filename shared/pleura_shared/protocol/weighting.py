"""How much each site's step counts, weight by weight. Under secure aggregation a site must apply this itself."""

from collections.abc import Callable, Collection, Sequence

import numpy as np
import torch
from torch import Tensor

from pleura_shared.model.networks import CoDAFew
from pleura_shared.protocol.sizing import aggregation_weight


def selection(network: CoDAFew, chosen: Callable[[str], bool]) -> Tensor:
    """A boolean for each weight, by the name of its parameter."""
    flags, lengths = zip(*((chosen(name), weight.numel()) for name, weight in network.named_parameters()), strict=True)
    return torch.from_numpy(np.repeat(flags, lengths))


def trained_by(network: CoDAFew, site: int, structures: Sequence[str], labelled: Collection[str]) -> Tensor:
    """A style belongs to its site, and a structure's head to the sites that label it."""
    unlabelled_heads = tuple(f"heads.{index}." for index, name in enumerate(structures) if name not in labelled)

    def is_trained(parameter: str) -> bool:
        if is_site_style(parameter):
            return parameter.startswith(f"looks.{site}.")
        return not parameter.startswith(unlabelled_heads)

    return selection(network, is_trained)


def is_segmenter(parameter: str) -> bool:
    return parameter.startswith(("content.", "segmenter.", "heads."))


def is_site_style(parameter: str) -> bool:
    return parameter.endswith((".style", ".mean_feature"))


def contribution(before: Tensor, after: Tensor, patients: int, trained: Tensor) -> Tensor:
    """A site's term in a round's sum. `after` is short if a site has been added since the step was taken."""
    step = torch.cat([after, before[len(after) :]]) - before
    return aggregation_weight(patients) * trained * step
