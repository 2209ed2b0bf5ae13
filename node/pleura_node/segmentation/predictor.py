"""A model's masks for one film."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import cv2
import numpy as np
import torch
from numpy.typing import NDArray

from pleura_node.imaging.film import GREY, Film, Frame, Grey, Mask, resample
from pleura_node.training.teacher import zoomed_logits
from pleura_shared.device import best_device
from pleura_shared.errors import PleuraError
from pleura_shared.identity import digest
from pleura_shared.model.card import STARTING_WEIGHTS, Card
from pleura_shared.model.file import Model
from pleura_shared.model.segmentation import SegmentationModule
from pleura_shared.records import fold
from pleura_shared.structures import structure

if TYPE_CHECKING:
    from pleura_node.tvgtanet.network import Branch

ALL = "all"
_SURE = 4.0  # a logit


@dataclass(frozen=True)
class Prediction:
    """One structure, on the networks' square."""

    logits: Grey
    mask: Mask
    frame: Frame = field(default_factory=Frame)  # where that square lies on the upright film
    agreement: float = 1.0  # the share of its area on which all zooms agree

    @cached_property
    def confidence(self) -> float:
        """The Jaccard index that the model itself expects, from 0 to 1."""
        probability = torch.from_numpy(self.logits).sigmoid().numpy()
        return float(probability[self.mask].sum() / max(1, self.mask.sum() + probability[~self.mask].sum()))

    @cached_property
    def tidied(self) -> Grey:
        """The logits, made to agree with the mask."""
        forced = np.where(self.mask, np.float32(_SURE), np.float32(-_SURE))
        return np.where((self.logits > 0) == self.mask, self.logits, forced)

    def at_size(self, rows: int, columns: int) -> Mask:
        """On the whole upright film. Enlarging the logits, not the mask, gives a smooth edge."""
        mask = np.zeros((rows, columns), bool)
        framed = self.frame.cut(mask)
        np.greater(resample(self.tidied, *framed.shape), 0, out=framed)
        return mask

    def probabilities_at_size(self, rows: int, columns: int) -> Grey:
        """On the whole upright film, and before any tidying. They are 0 outside the frame."""
        plane = np.zeros((rows, columns), np.float32)
        framed = self.frame.cut(plane)
        framed[:] = torch.from_numpy(resample(self.logits, *framed.shape)).sigmoid().numpy()
        return plane


def tidy(name: str, logits: Grey) -> Mask:
    """Keeps as many parts as the structure has, the largest first, and fills their holes."""
    mask = logits > 0
    if (parts := structure(name).parts) is None:
        return mask
    outlines, _ = cv2.findContours(mask.view(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    largest = sorted(outlines, key=cv2.contourArea)[-parts:]
    return cv2.drawContours(np.zeros(mask.shape, np.uint8), largest, -1, (1,), cv2.FILLED) > 0


def choose_structures(card: Card, asked: str | Iterable[str] | None) -> tuple[str, ...]:
    """From names, which may be joined by commas; or "all"; or None for the model's default."""
    if asked is None:
        return card.default_structures
    names = {fold(name) for name in (asked.split(",") if isinstance(asked, str) else asked)} - {""}
    if names == {ALL}:
        return card.structures
    lacking = ", ".join(sorted(names - set(map(fold, card.structures))))
    if lacking or not names:
        raise PleuraError(
            f"The model has no structure {lacking!r}. Choose {ALL}, or from: {', '.join(card.structures)}."
        )
    return tuple(name for name in card.structures if fold(name) in names)


class Predictor:
    """`structures` are those that its user wants drawn, and `digest` is the SHA-256 of the model's file."""

    def __init__(self, model: Model, structures: str | Iterable[str] | None = None, digest: str = "unsaved") -> None:
        self.card, self.digest, self.input_format = model.card, digest, GREY
        self.structures = choose_structures(model.card, structures)
        self._model = model
        self._branch: Branch | None = None
        if model.card.recipe:
            from pleura_node.tvgtanet import network  # only such a model needs the frozen networks

            self._branch = network.Branch.restore(model)
            self.input_format = self._branch.preset.input_format

    @classmethod
    def load(cls, path: Path | None, structures: str | Iterable[str] | None = None) -> "Predictor":
        return cls(Model.load(path), structures, digest((path or STARTING_WEIGHTS).read_bytes()))

    @cached_property
    def module(self) -> SegmentationModule:
        """Raises `PleuraError` for a model that is TVGTANet alone."""
        return SegmentationModule(self._model, self.structures).to(best_device())

    def __call__(self, image: Grey, names: Sequence[str] | None = None) -> dict[str, Prediction]:
        """From one look at a film's `small(self.input_format)`. Without `names`, all of the model's structures."""
        names = names or self.card.structures
        planes = self._logits(image[None], names)[0]
        return {name: Prediction(plane, tidy(name, plane)) for name, plane in zip(names, planes, strict=True)}

    def averaged(self, film: Film, names: Sequence[str]) -> dict[str, Prediction]:
        """The mean of looks from a little nearer and further. The heart's edge gains most."""
        zoomed = zoomed_logits(lambda views: self._logits(views, names), film.small())
        found = {}
        for name, planes in zip(names, zoomed.swapaxes(0, 1), strict=True):
            logits, inside = planes.mean(0), planes > 0
            agreement = int(inside.all(0).sum()) / max(1, int(inside.any(0).sum()))
            found[name] = Prediction(logits, tidy(name, logits), film.frame, agreement)
        return found

    @torch.no_grad()
    def _logits(self, images: NDArray, names: Sequence[str]) -> Grey:
        """(images, names, side, side)."""
        batch = torch.from_numpy(images).view(len(images), -1, *images.shape[-2:]).to(best_device())
        if self._branch:
            return self._branch(batch)[None, [self.card.structures.index(name) for name in names]].cpu().numpy()
        return self.module.logits(batch, names).cpu().numpy()


@cache
def bundled_predictor() -> Predictor:
    """It has seen no patient, so it can judge any film and any mask without leaking one into another."""
    return Predictor.load(None)
