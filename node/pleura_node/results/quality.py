"""Whether to believe a film's masks. Tags can lie, so this judges the image."""

from dataclasses import dataclass

import numpy as np

from pleura_node.imaging.film import Grey, UnusableFile
from pleura_node.prediction import Prediction, Predictor
from pleura_node.results.measurement import Span, midline, right_and_left

_SURE = {"lungs": 0.9, "heart": 0.8}
_NOT_A_CHEST = 0.6
_ONE_LUNG = "one lung is missing or much smaller than the other"
_LUNG_SIZE = "the lungs have an unlikely size"
_HEART_WIDTH = "the heart has an unlikely width"


@dataclass(frozen=True)
class Verdict:
    predictions: dict[str, Prediction]
    doubts: list[str]  # reasons for a person to look
    inverted: bool = False

    @property
    def measurable(self) -> bool:
        """A ratio from masks of an unlikely shape would mislead."""
        return not {_ONE_LUNG, _LUNG_SIZE, _HEART_WIDTH} & set(self.doubts)


def predict_and_judge(predictor: Predictor, image: Grey) -> Verdict:
    """Raises `UnusableFile` if the image shows no chest."""
    found = predictor(image)
    if predictor.card.recipe:  # TVGTANet alone knows nothing of chests, and its maps are not probabilities
        return Verdict(found, ["this model has no automatic checks"])
    doubts = _doubts(image, found)
    if doubts:
        negative = predictor(1 - image)
        if _likeness(1 - image, negative) > max(_likeness(image, found), _SURE["lungs"] - 0.1):
            note = "it looks like a negative, and was inverted"
            return Verdict(negative, [note, *_doubts(1 - image, negative)], inverted=True)
        if _likeness(image, found) < _NOT_A_CHEST:
            raise UnusableFile("it does not look like an upright frontal chest: no lungs were found")
    return Verdict(found, doubts)


def is_trustworthy(image: Grey, found: dict[str, Prediction]) -> bool:
    return not _doubts(image, found)


def _likeness(image: Grey, found: dict[str, Prediction]) -> float:
    """How much the image looks like a chest with bone bright, from 0 to 1."""
    lungs = found["lungs"]
    if lungs.mask.mean() < 0.03:
        return 0.0
    return lungs.confidence * (1 if _lungs_are_dark(image, lungs) else 0.75)


def _lungs_are_dark(image: Grey, lungs: Prediction) -> bool:
    middle, rows = midline(lungs.mask), lungs.mask.any(1)
    return bool(np.median(image[rows, max(0, middle - 4) : middle + 4]) > np.median(image[lungs.mask]))


def _doubts(image: Grey, found: dict[str, Prediction]) -> list[str]:
    if missing := [name for name in _SURE if not found[name].mask.any()]:
        return [f"no {name} found" for name in missing]
    doubts = [f"the model is unsure of the {name}" for name, least in _SURE.items() if found[name].confidence < least]
    lungs, heart = found["lungs"].mask, found["heart"].mask
    smaller, larger = sorted(side.mean() for side in right_and_left(lungs))
    if smaller < 0.4 * larger:
        doubts.append(_ONE_LUNG)
    elif not 0.08 < lungs.mean() < 0.65:
        doubts.append(_LUNG_SIZE)
    if not _lungs_are_dark(image, found["lungs"]):
        doubts.append("the lungs are not darker than the mediastinum")
    chest, cardiac = Span.of(lungs), Span.of(heart)
    if not 0.25 < cardiac.width / chest.width < 0.8:
        doubts.append(_HEART_WIDTH)
    if (cardiac.start + cardiac.end) - (chest.start + chest.end) < -0.04 * chest.width:
        doubts.append("the heart is on the wrong side: the film may be mirrored, or show dextrocardia")
    return doubts
