"""Whether to believe a film's masks. Tags can lie, so this judges the image."""

from dataclasses import dataclass

import cv2
import numpy as np

from pleura_node.imaging.film import Grey, UnusableFile
from pleura_node.prediction import Prediction, Predictor
from pleura_node.results.measurement import Span, right_and_left

_SURE = {"lungs": 0.9, "heart": 0.85}  # confidences; ordinary films have about 0.97 and 0.95
_NO_CHEST = 0.6
_LEAST_CONTRAST, _NO_CONTRAST = 0.42, 0.2  # ordinary films have about 0.7
_MIRROR_GAIN = 0.01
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
    contrast = _contrast(image, found)
    if contrast < _LEAST_CONTRAST:
        negative = 1 - image
        inverted = predictor(negative)
        if _contrast(negative, inverted) >= _LEAST_CONTRAST and _sureness(inverted) > max(
            _sureness(found), sum(_SURE.values())
        ):
            note = "it looks like a negative, and was inverted"
            return Verdict(inverted, [note, *_all_doubts(predictor, negative, inverted)], inverted=True)
    lungs, heart = (found[name].confidence for name in _SURE)
    if lungs < _NO_CHEST or (lungs < _SURE["lungs"] and heart < _NO_CHEST and contrast < _NO_CONTRAST):
        raise UnusableFile("it does not look like an upright frontal chest: no lungs were found")
    return Verdict(found, _all_doubts(predictor, image, found))


def is_trustworthy(image: Grey, found: dict[str, Prediction]) -> bool:
    return not _doubts(image, found)


def _sureness(found: dict[str, Prediction]) -> float:
    return sum(found[name].confidence for name in _SURE)


def _contrast(image: Grey, found: dict[str, Prediction]) -> float:
    """How well darkness follows the lung mask, in and around it, as a correlation. A network can be sure of noise."""
    lungs = found["lungs"].mask & ~found["heart"].mask  # some hospitals label the lung behind the heart
    near = cv2.dilate(lungs.view(np.uint8), np.ones((25, 25), np.uint8)) > 0
    greys = cv2.GaussianBlur(image, (0, 0), 2)[near]
    if not lungs.any() or lungs[near].all() or not np.ptp(greys):
        return 0.0
    return -float(np.corrcoef(greys, lungs[near])[0, 1])


def _all_doubts(predictor: Predictor, image: Grey, found: dict[str, Prediction]) -> list[str]:
    """The network never trains on mirrored films, so it is surer of the right way round."""
    mirrored = predictor(np.ascontiguousarray(image[:, ::-1]))
    gain = _sureness(mirrored) - _sureness(found)
    return _doubts(image, found) + ["it may be mirrored, or show dextrocardia"] * (gain > _MIRROR_GAIN)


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
    if _contrast(image, found) < _LEAST_CONTRAST:
        doubts.append("the lungs are hardly darker than what is around them")
    chest, cardiac = Span.of(lungs), Span.of(heart)
    if not 0.25 < cardiac.width / chest.width < 0.8:
        doubts.append(_HEART_WIDTH)
    return doubts
