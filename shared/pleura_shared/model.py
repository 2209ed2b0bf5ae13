"""The model file: one safetensors file that holds a network's weights and its card."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

import safetensors.torch

from pleura_shared.card import METADATA_KEY, STARTING_WEIGHTS, Card, read_card
from pleura_shared.errors import PleuraError
from pleura_shared.files import write_atomically
from pleura_shared.networks import CoDAFew


@dataclass(frozen=True)
class Model:
    card: Card
    network: CoDAFew

    @classmethod
    def load(cls, path: Path | None = None) -> Self:
        """The model at `path`, or the bundled starting weights."""
        path = path or STARTING_WEIGHTS
        card = read_card(path)
        network = CoDAFew(len(card.structures), len(card.sites))
        tensors = safetensors.torch.load_file(path)
        try:
            network.load_state_dict(tensors)
        except RuntimeError as error:
            raise PleuraError(f"{path} is damaged: its weights do not fit its architecture.") from error
        if not all(tensor.isfinite().all() for tensor in tensors.values()):
            raise PleuraError(f"{path} is damaged: some of its weights are not numbers.")
        return cls(card, network)

    def to_bytes(self) -> bytes:
        tensors = {name: tensor.cpu().contiguous() for name, tensor in self.network.state_dict().items()}
        return safetensors.torch.save(tensors, {METADATA_KEY: self.card.model_dump_json()})

    def save(self, path: Path) -> None:
        write_atomically(path, self.to_bytes(), private=self.card.kind == "adapted")
