"""A model's masks for one film."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from monai.transforms import FillHoles, KeepLargestConnectedComponent
from numpy.typing import NDArray

from pleura_node.imaging.film import Grey, resample
from pleura_shared.device import best_device
from pleura_shared.model import Model
from pleura_shared.networks import SIDE, resize

_PARTS = {"lungs": 2, "heart": 1}  # other structures keep all of their parts
_SURE = 4.0  # a logit


@dataclass(frozen=True)
class Prediction:
    """One structure, upright on the networks' square."""

    logits: Grey
    mask: NDArray[np.bool_]

    @property
    def confidence(self) -> float:
        """The Jaccard index that the model itself expects, from 0 to 1."""
        probability = torch.from_numpy(self.logits).sigmoid().numpy()
        return float(probability[self.mask].sum() / max(1, self.mask.sum() + probability[~self.mask].sum()))

    def at_size(self, rows: int, columns: int) -> NDArray[np.bool_]:
        """Enlarging the logits, not the mask, gives a smooth edge."""
        tidied = np.where((self.logits > 0) == self.mask, self.logits, np.where(self.mask, _SURE, -_SURE))
        return resample(tidied.astype(np.float32), rows, columns) > 0


def tidy(structure: str, logits: Grey) -> Prediction:
    mask = torch.from_numpy(logits > 0)[None].to(torch.uint8)
    if structure in _PARTS and mask.any():
        largest = KeepLargestConnectedComponent([1], is_onehot=False, connectivity=2, num_components=_PARTS[structure])
        mask = FillHoles([1], connectivity=1)(largest(mask))  # type: ignore[assignment]
    return Prediction(logits, mask[0].numpy() > 0)


class Predictor:
    def __init__(self, model: Model) -> None:
        self.card, self._device = model.card, best_device()
        self._network = model.network.to(self._device)
        self._branch = None
        if model.card.fusion:
            from pleura_node.adaptation.branch import Branch  # only adapted models need the frozen networks

            self._branch = Branch.restore(model)

    @classmethod
    def load(cls, path: Path | None) -> "Predictor":
        return cls(Model.load(path))

    @torch.no_grad()
    def __call__(self, image: Grey) -> dict[str, Prediction]:
        """`image` is a film's `small()`."""
        film = torch.from_numpy(image)[None, None].to(self._device)
        logits = resize(self._network(film), SIDE)[0]
        if self._branch:
            logits = self._branch.fuse(film, logits)
        return {name: tidy(name, plane) for name, plane in zip(self.card.structures, logits.cpu().numpy(), strict=True)}
