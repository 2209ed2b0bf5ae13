"""The model file: one safetensors file that holds a network's weights and its card."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import safetensors.torch
from torch import Tensor

from pleura_shared.errors import PleuraError
from pleura_shared.files import write_atomically
from pleura_shared.identity import PrivateKey
from pleura_shared.model.card import METADATA_KEY, STARTING_WEIGHTS, Card, read_card
from pleura_shared.model.networks import CoDAFew
from pleura_shared.model.signature import SIGNATURE_KEY, read_signer, signature_on

_ORIGINAL = "original."


@dataclass(frozen=True)
class Model:
    card: Card
    compact: CoDAFew | None
    branch: dict[str, Tensor] = field(default_factory=dict)  # TVGTANet's adapters and supports, if it stands alone
    original: CoDAFew | None = None  # for the card's unadapted structures

    @property
    def network(self) -> CoDAFew:
        if self.compact is None:
            raise PleuraError(
                "This model is TVGTANet alone, from --preset paper. It can only segment and be evaluated."
            )
        return self.compact

    @classmethod
    def load(cls, path: Path | None = None) -> Self:
        """The model at `path`, or the bundled starting weights."""
        path = path or STARTING_WEIGHTS
        card, tensors = read_card(path), safetensors.torch.load_file(path)
        read_signer(path)
        if not all(tensor.isfinite().all() for tensor in tensors.values()):
            raise PleuraError(f"{path} is damaged: some of its weights are not numbers.")
        if card.recipe:
            return cls(card, None, tensors)
        network = CoDAFew(len(card.structures), len(card.sites))
        original = CoDAFew(len(card.structures), len(card.sites)) if card.unadapted else None
        try:
            if original:
                names = [name for name in tensors if name.startswith(_ORIGINAL)]
                original.load_state_dict({name.removeprefix(_ORIGINAL): tensors.pop(name) for name in names})
            network.load_state_dict(tensors)
        except RuntimeError as error:
            raise PleuraError(f"{path} is damaged: its weights do not fit its architecture.") from error
        return cls(card, network, original=original)

    def grown(self, structures: tuple[str, ...], sites: tuple[str, ...]) -> CoDAFew:
        """A copy of the network, with a fresh head for each added structure and a borrowed look for each new site."""
        network = CoDAFew(len(structures), len(sites))
        shared = {name: weight for name, weight in self.network.state_dict().items() if not name.startswith("looks.")}
        network.load_state_dict(network.state_dict() | shared)
        for index, site in enumerate(sites):
            source = self.card.sites.index(site) if site in self.card.sites else 0
            network.look(index).load_state_dict(self.network.look(source).state_dict())
        return network

    def to_bytes(self, signer: PrivateKey | None = None) -> bytes:
        tensors = self.compact.state_dict() if self.compact else self.branch
        tensors = tensors | (self.original.state_dict(prefix=_ORIGINAL) if self.original else {})
        tensors = {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}
        metadata = {METADATA_KEY: self.card.model_dump_json()}
        if signer:
            arrays = {name: tensor.numpy() for name, tensor in tensors.items()}
            metadata[SIGNATURE_KEY] = signature_on(metadata[METADATA_KEY], arrays, signer)
        return safetensors.torch.save(tensors, metadata)

    def save(self, path: Path, *, private: bool = False) -> None:
        write_atomically(path, self.to_bytes(), private=private or self.card.kind == "adapted")
