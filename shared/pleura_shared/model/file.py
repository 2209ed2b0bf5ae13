"""The model file: one safetensors file that holds a network's weights and its card."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, Self

import safetensors.torch
from torch import Tensor

from pleura_shared.errors import PleuraError
from pleura_shared.files import write_atomically
from pleura_shared.identity import PrivateKey
from pleura_shared.model.card import METADATA_KEY, STARTING_WEIGHTS, Card, Gain, Spend, read_card
from pleura_shared.model.networks import CoDAFew
from pleura_shared.model.signature import SIGNATURE_KEY, read_signer, signature_on

_ORIGINAL = "original."  # once before a tensor's name for each network back


@dataclass(frozen=True)
class Model:
    card: Card
    compact: CoDAFew | None
    branch: dict[str, Tensor] = field(default_factory=dict)  # TVGTANet's adapters and supports, if it stands alone
    originals: tuple[CoDAFew, ...] = ()  # for the card's unadapted structures, the latest first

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
        count = 1 + max(map(card.network_of, card.structures))
        networks: list[CoDAFew] = []
        try:
            for back in reversed(range(count)):
                prefix = _ORIGINAL * back
                names = [name for name in tensors if name.startswith(prefix)]
                networks.insert(0, CoDAFew(card.dimensions, len(card.structures), len(card.sites)))
                networks[0].load_state_dict({name.removeprefix(prefix): tensors.pop(name) for name in names})
        except RuntimeError as error:
            raise PleuraError(f"{path} is damaged: its weights do not fit its architecture.") from error
        return cls(card, networks[0], originals=tuple(networks[1:]))

    def network_for(self, structure: str) -> CoDAFew:
        return (self.network, *self.originals)[self.card.network_of(structure)]

    def grown(self, structures: tuple[str, ...], sites: tuple[str, ...], source: CoDAFew | None = None) -> CoDAFew:
        """A copy of the network, with a fresh head for each added structure and a borrowed style for each new site."""
        source = source or self.network
        network = CoDAFew(self.card.dimensions, len(structures), len(sites))
        wanted = network.state_dict()
        shared = {
            name: weight
            for name, weight in source.state_dict().items()
            if name in wanted and not name.startswith("looks.")
        }
        network.load_state_dict(wanted | shared)
        for index, site in enumerate(sites):
            lender = self.card.sites.index(site) if site in self.card.sites else 0
            network.site_style(index).load_state_dict(source.site_style(lender).state_dict())
        return network

    def succeeded_by(
        self,
        network: CoDAFew,
        kind: Literal["federated", "adapted"],
        origin: str,
        *,
        structures: tuple[str, ...],
        sites: tuple[str, ...],
        labelled: Collection[str],
        taught: Collection[str] = (),
        spends: Collection[Spend] = (),
        gains: Collection[Gain] = (),
        drawn_by: Mapping[str, CoDAFew] | None = None,
    ) -> "Model":
        """The model that training made of this one. `network` was `grown` to these structures and sites.

        Training on one structure shifts the others, and no label is there to show it. So a structure that was neither
        labelled, nor `taught` by another model, keeps the network that drew it before. `drawn_by` gives some
        structures to other networks, which are either this model's or `grown` alike.
        """
        kept = {name: self.network_for(name) for name in self.card.structures if name not in (*labelled, *taught)}
        kept |= {name: other for name, other in (drawn_by or {}).items() if other is not network}
        originals = list(dict.fromkeys(kept.values()))
        card = Card(
            kind=kind,
            dimensions=self.card.dimensions,
            licence=self.card.licence,
            structures=structures,
            sites=sites,
            privacy=(*self.card.privacy, *spends),
            gains=(*self.card.gains, *gains),
            origin=(*self.card.origin, origin),
            labelled=tuple(name for name in structures if name in labelled or name in self.card.ever_labelled),
            unadapted=tuple(kept),
            networks_back={name: 1 + originals.index(one) for name, one in kept.items()},
        )
        own = (self.network, *self.originals)
        originals = [self.grown(structures, sites, one) if one in own else one for one in originals]
        return Model(card, network, originals=tuple(originals))

    def to_bytes(self, signer: PrivateKey | None = None) -> bytes:
        tensors = dict(self.compact.state_dict() if self.compact else self.branch)
        for back, original in enumerate(self.originals, 1):
            tensors |= original.state_dict(prefix=_ORIGINAL * back)
        tensors = {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}
        metadata = {METADATA_KEY: self.card.model_dump_json()}
        if signer:
            arrays = {name: tensor.numpy() for name, tensor in tensors.items()}
            metadata[SIGNATURE_KEY] = signature_on(metadata[METADATA_KEY], arrays, signer)
        return safetensors.torch.save(tensors, metadata)

    def save(self, path: Path, *, private: bool = False) -> None:
        write_atomically(path, self.to_bytes(), private=private or self.card.kind == "adapted")
