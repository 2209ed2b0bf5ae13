"""Whether to believe a film's masks. Tags can lie, so this judges the image."""

from dataclasses import dataclass, field, replace
from itertools import product

import cv2
import numpy as np

from pleura_node.imaging.film import Film, Grey, Orientation, UnusableFile
from pleura_node.segmentation.measurement import Span, right_and_left
from pleura_node.segmentation.predictor import Prediction, Predictor

# Confidences. Of films whose lungs score over 90, all but one in a hundred pass the first pair.
_SURE = {"lungs": 0.95, "heart": 0.9}
_LIKELY = {"lungs": 0.9, "heart": 0.85}
_NO_CHEST = 0.6
_MIN_CONTRAST, _NO_CONTRAST = 0.42, 0.2  # ordinary films have about 0.7
_MIRROR_GAIN, _CORRECTION_GAIN = 0.01, 0.04
_ONE_LUNG = "one lung is missing or much smaller than the other"
_LUNG_SIZE = "the lungs have an unlikely size"
_HEART_WIDTH = "the heart has an unlikely width"
_OPAQUE = "the lungs are hardly darker than what is around them"
_MIRROR = Orientation(flip_columns=True)
_TURNS = {
    Orientation(): "",
    Orientation(transpose=True, flip_columns=True): "it looks turned on its side, and was turned upright",
    Orientation(transpose=True, flip_rows=True): "it looks turned on its side, and was turned upright",
    Orientation(flip_rows=True, flip_columns=True): "it looks upside down, and was turned upright",
}


@dataclass(frozen=True)
class Verdict:
    """The predictions are of the film after `turn` and, if it is `inverted`, after that too."""

    predictions: dict[str, Prediction]
    doubts: list[str]  # reasons for a person to look
    inverted: bool = False
    turn: Orientation = field(default_factory=Orientation)

    @property
    def measurable(self) -> bool:
        """A ratio from masks of an unlikely shape, or whose edges are hidden, would mislead."""
        return not {_ONE_LUNG, _LUNG_SIZE, _HEART_WIDTH, _OPAQUE} & set(self.doubts)

    def corrected(self, film: Film) -> Film:
        grey = self.turn.upright(1 - film.grey if self.inverted else film.grey)
        return replace(film, grey=grey, orientation=film.orientation.then(self.turn))


def predict_and_judge(predictor: Predictor, image: Grey) -> Verdict:
    """Raises `UnusableFile` if the image shows no chest."""
    found = predictor(image)
    if predictor.card.recipe:  # TVGTANet alone knows nothing of chests, and its maps are not probabilities
        return Verdict(found, ["this model has no automatic checks"])
    verdict = Verdict(found, _doubts(image, found, _SURE))
    if verdict.doubts:
        verdict = _correction(predictor, image, found) or verdict
        _require_chest(image, verdict)
    upright = verdict.corrected(Film(image)).grey
    if _looks_mirrored(predictor, upright, verdict):
        verdict.doubts.append("it may be mirrored, or show dextrocardia")
    return replace(verdict, predictions=predictor.refined(upright, verdict.predictions))


def is_trustworthy(image: Grey, found: dict[str, Prediction]) -> bool:
    return not _doubts(image, found, _LIKELY)


def _correction(predictor: Predictor, image: Grey, found: dict[str, Prediction]) -> Verdict | None:
    """The turn or inversion that gives a clearly better chest, if there is one. A film is never mirrored."""
    best, to_beat = None, max(_sureness(found) + _CORRECTION_GAIN, sum(_SURE.values()))
    for inverted, turn in list(product((False, True), _TURNS))[1:]:
        tried = turn.upright(1 - image if inverted else image)
        other = predictor(tried)
        if (score := _likeness(predictor, tried, other)) > to_beat:
            changes = [_TURNS[turn], "it looks like a negative, and was inverted" * inverted]
            best = Verdict(other, [*filter(None, changes), *_doubts(tried, other, _SURE)], inverted, turn)
            to_beat = score
    return best


def _likeness(predictor: Predictor, image: Grey, found: dict[str, Prediction]) -> float:
    """How sure the model is of a sound chest here, even a mirrored one."""
    views = [(image, found)]
    if found["lungs"].confidence > _LIKELY["lungs"]:
        views.append((mirrored := _MIRROR.upright(image), predictor(mirrored)))
    return max((_sureness(view[1]) for view in views if is_trustworthy(*view)), default=0)


def _looks_mirrored(predictor: Predictor, image: Grey, verdict: Verdict) -> bool:
    """The network never trains on mirrored films, so it is surer of the right way round."""
    found = predictor(mirrored := _MIRROR.upright(image))
    gain = _sureness(found) - _sureness(verdict.predictions)
    return gain > _MIRROR_GAIN and (not verdict.doubts or is_trustworthy(mirrored, found))


def _require_chest(image: Grey, verdict: Verdict) -> None:
    lungs, heart = (verdict.predictions[name].confidence for name in _SURE)
    unlikely = lungs < _LIKELY["lungs"] and heart < _NO_CHEST
    if lungs < _NO_CHEST or (unlikely and _contrast(image, verdict.predictions) < _NO_CONTRAST):
        raise UnusableFile("it does not look like a frontal chest: no lungs were found")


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


def _doubts(image: Grey, found: dict[str, Prediction], sure: dict[str, float]) -> list[str]:
    if missing := [name for name in _SURE if not found[name].mask.any()]:
        return [f"no {name} found" for name in missing]
    doubts = [f"the model is unsure of the {name}" for name, least in sure.items() if found[name].confidence < least]
    lungs, heart = found["lungs"].mask, found["heart"].mask
    smaller, larger = sorted(side.mean() for side in right_and_left(lungs))
    if smaller < 0.4 * larger:
        doubts.append(_ONE_LUNG)
    elif not 0.08 < lungs.mean() < 0.65:
        doubts.append(_LUNG_SIZE)
    if _contrast(image, found) < _MIN_CONTRAST:
        doubts.append(_OPAQUE)
    chest, cardiac = Span.of(lungs), Span.of(heart)
    if not 0.25 < cardiac.width / chest.width < 0.8:
        doubts.append(_HEART_WIDTH)
    return doubts
