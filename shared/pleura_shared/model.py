"""The model file: one safetensors file that holds a network's weights and its card."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import safetensors.torch
from torch import Tensor

from pleura_shared.card import METADATA_KEY, STARTING_WEIGHTS, Card, read_card
from pleura_shared.errors import PleuraError
from pleura_shared.files import write_atomically
from pleura_shared.networks import CoDAFew

_BRANCH = "branch."


@dataclass(frozen=True)
class Model:
    card: Card
    network: CoDAFew
    branch: dict[str, Tensor] = field(default_factory=dict)  # an adapted model's adapters and support features

    @classmethod
    def load(cls, path: Path | None = None) -> Self:
        """The model at `path`, or the bundled starting weights."""
        path = path or STARTING_WEIGHTS
        card = read_card(path)
        network = CoDAFew(len(card.structures), len(card.sites))
        tensors = safetensors.torch.load_file(path)
        branch = {name.removeprefix(_BRANCH): tensor for name, tensor in tensors.items() if name.startswith(_BRANCH)}
        try:
            network.load_state_dict({name: tensor for name, tensor in tensors.items() if not name.startswith(_BRANCH)})
        except RuntimeError as error:
            raise PleuraError(f"{path} is damaged: its weights do not fit its architecture.") from error
        if not all(tensor.isfinite().all() for tensor in tensors.values()):
            raise PleuraError(f"{path} is damaged: some of its weights are not numbers.")
        return cls(card, network, branch)

    def grown(self, structures: tuple[str, ...], sites: tuple[str, ...]) -> CoDAFew:
        """A copy of the network, with a fresh head for each added structure and a borrowed look for each new site."""
        network = CoDAFew(len(structures), len(sites))
        shared = {name: weight for name, weight in self.network.state_dict().items() if not name.startswith("looks.")}
        network.load_state_dict(network.state_dict() | shared)
        for index, site in enumerate(sites):
            source = self.card.sites.index(site) if site in self.card.sites else 0
            network.look(index).load_state_dict(self.network.look(source).state_dict())
        return network

    def to_bytes(self) -> bytes:
        tensors = self.network.state_dict() | {_BRANCH + name: tensor for name, tensor in self.branch.items()}
        tensors = {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}
        return safetensors.torch.save(tensors, {METADATA_KEY: self.card.model_dump_json()})

    def save(self, path: Path, *, private: bool = False) -> None:
        write_atomically(path, self.to_bytes(), private=private or self.card.kind == "adapted")
