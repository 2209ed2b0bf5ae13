"""A model's masks for one film."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import cv2
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pleura_node.imaging.film import GREY, Grey, resample
from pleura_shared.device import best_device
from pleura_shared.model.dimensions import SIDE
from pleura_shared.model.file import Model
from pleura_shared.model.networks import resize

_PARTS = {"lungs": 2, "heart": 1}  # other structures keep all of their parts
_SURE = 4.0  # a logit
_ZOOMS = (0.9, 1.1)


@dataclass(frozen=True)
class Prediction:
    """One structure, upright on the networks' square."""

    logits: Grey
    mask: NDArray[np.bool_]

    @cached_property
    def confidence(self) -> float:
        """The Jaccard index that the model itself expects, from 0 to 1."""
        probability = torch.from_numpy(self.logits).sigmoid().numpy()
        return float(probability[self.mask].sum() / max(1, self.mask.sum() + probability[~self.mask].sum()))

    @cached_property
    def tidied(self) -> Grey:
        """The logits, made to agree with the mask."""
        forced = np.where(self.mask, _SURE, -_SURE)
        return np.where((self.logits > 0) == self.mask, self.logits, forced).astype(np.float32)

    def at_size(self, rows: int, columns: int) -> NDArray[np.bool_]:
        """Enlarging the logits, not the mask, gives a smooth edge."""
        return resample(self.tidied, rows, columns) > 0


def tidy(structure: str, logits: Grey) -> Prediction:
    """Keeps as many parts as the structure has, the largest first, and fills their holes."""
    mask = logits > 0
    if structure in _PARTS:
        outlines, _ = cv2.findContours(mask.view(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
        largest = sorted(outlines, key=cv2.contourArea)[-_PARTS[structure] :]
        mask = cv2.drawContours(np.zeros(mask.shape, np.uint8), largest, -1, (1,), cv2.FILLED) > 0
    return Prediction(logits, mask)


class Predictor:
    def __init__(self, model: Model) -> None:
        self.card = model.card
        self._logits: Callable[[Tensor], Tensor]
        if model.card.recipe:
            from pleura_node.tvgtanet.network import Branch  # only such a model needs the frozen networks

            self._logits = branch = Branch.restore(model)
            self.input_format = branch.preset.input_format
        else:
            self.input_format = GREY
            self._networks = [model.network_for(name).to(best_device()) for name in self.card.structures]
            self._logits = self._compact_logits

    @classmethod
    def load(cls, path: Path | None) -> "Predictor":
        return cls(Model.load(path))

    def __call__(self, image: Grey) -> dict[str, Prediction]:
        """`image` is a film's `small(self.input_format)`."""
        return self._tidied(self._planes(image))

    def refined(self, image: Grey, found: dict[str, Prediction]) -> dict[str, Prediction]:
        """`found`, averaged with what is found from a little nearer and further. The heart's edge gains most."""
        planes = np.stack([one.logits for one in found.values()])
        for zoom in _ZOOMS:
            move = cv2.getRotationMatrix2D(((SIDE - 1) / 2,) * 2, 0, zoom)
            back = cv2.invertAffineTransform(move)
            for total, plane in zip(planes, self._planes(cv2.warpAffine(image, move, (SIDE, SIDE))), strict=True):
                total += cv2.warpAffine(plane, back, (SIDE, SIDE), borderMode=cv2.BORDER_REPLICATE)
        return self._tidied(planes / (1 + len(_ZOOMS)))

    @torch.no_grad()
    def _planes(self, image: NDArray) -> Grey:
        return self._logits(torch.from_numpy(image).view(1, -1, *image.shape[-2:]).to(best_device())).cpu().numpy()

    def _tidied(self, planes: NDArray) -> dict[str, Prediction]:
        return {name: tidy(name, plane) for name, plane in zip(self.card.structures, planes, strict=True)}

    def _compact_logits(self, film: Tensor) -> Tensor:
        logits = {network: network(film)[0] for network in set(self._networks)}
        return resize(torch.stack([logits[network][i] for i, network in enumerate(self._networks)])[None], SIDE)[0]
