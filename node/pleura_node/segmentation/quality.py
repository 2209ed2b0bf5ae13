"""Whether to believe a film's masks. It flags what looks wrong in them, not what looks ill in the patient."""

from dataclasses import dataclass

import cv2
import numpy as np

from pleura_node.imaging.film import Film, Grey, Mask
from pleura_node.segmentation.measurement import RATIO_OF, measure, right_and_left
from pleura_node.segmentation.predictor import Prediction, Predictor
from pleura_node.segmentation.screening import Screening
from pleura_shared.structures import structure

# The lungs' Jaccard index, as a least-squares line through sound and degraded films.
_INTERCEPT, _PER_CONFIDENCE, _PER_AGREEMENT = -61.0, 105.0, 54.0
_MIN_EXPECTED_SCORE = 81.0
_BLANK, _MAX_BLANK_OUTLINE = 0.004, 0.1  # the range of grey round a pixel, and the share of an outline
_MAX_CUT_OFF = 0.3  # the share of the lungs' height that may lie along a side of the film
_MIN_SIDE = 0.35  # of the other side's area
_BELIEVABLE_RATIO = (0.25, 0.85)


@dataclass(frozen=True)
class Verdict:
    film: Film  # as the model saw it
    predictions: dict[str, Prediction]  # those that were asked for, and those of the ratio
    doubts: list[str]  # reasons for a person to look
    measurable: bool  # whether both masks of the cardiothoracic ratio are believed
    expected_score: float | None = None  # the lungs' likely Jaccard index, from 0 to 100


def judge(predictor: Predictor, screening: Screening) -> Verdict:
    """Raises `UnusableFile` unless the film is a frontal chest."""
    if predictor.card.recipe:  # TVGTANet alone knows nothing of chests, and its maps are not probabilities
        film = screening.as_read
        found = predictor(film.small(predictor.input_format))
        return Verdict(film, found, [*film.doubts, "this model has no automatic checks"], measurable=True)

    film = screening.chest()
    found = predictor.averaged(film, tuple(dict.fromkeys([*RATIO_OF, *predictor.structures])))
    score = expected_score(found)
    about_ratio = _ratio_doubts(found)
    if not screening.is_surely_frontal:
        about_ratio.insert(0, "it may not be a frontal chest")
    if score < _MIN_EXPECTED_SCORE:
        about_ratio.append("its expected score is low")
    if _blank_share(film.small(), found["lungs"].mask) > _MAX_BLANK_OUTLINE:
        about_ratio.append("the film is blank where the lungs' edge should be")
    if _cut_off_share(found["lungs"].mask) > _MAX_CUT_OFF:
        about_ratio.append("a lung is cut off at the side")
    others = [doubt for name, one in found.items() if name not in RATIO_OF for doubt in _doubts(name, one)]
    return Verdict(film, found, [*film.doubts, *about_ratio, *others], not about_ratio, score)


def expected_score(found: dict[str, Prediction]) -> float:
    lungs = found["lungs"]
    return float(np.clip(_INTERCEPT + _PER_CONFIDENCE * lungs.confidence + _PER_AGREEMENT * lungs.agreement, 0, 100))


def is_trustworthy(found: dict[str, Prediction]) -> bool:
    return not _ratio_doubts(found)


def _ratio_doubts(found: dict[str, Prediction]) -> list[str]:
    doubts = [doubt for name in RATIO_OF for doubt in _doubts(name, found[name])]
    widths = measure({name: found[name].mask for name in RATIO_OF})
    if widths and not _BELIEVABLE_RATIO[0] < widths.ratio < _BELIEVABLE_RATIO[1]:
        doubts.append("the heart has an unlikely width")
    return doubts


def _blank_share(image: Grey, mask: Mask) -> float:
    """How much of the outline has nothing under it. A network is as sure of a guess there as of what it sees."""
    outline = cv2.morphologyEx(mask.view(np.uint8), cv2.MORPH_GRADIENT, np.ones((2, 2), np.uint8)) > 0
    contrast = cv2.morphologyEx(image, cv2.MORPH_GRADIENT, np.ones((3, 3), np.uint8))
    return float((contrast[outline] < _BLANK * np.ptp(image)).mean()) if outline.any() else 0.0


def _cut_off_share(lungs: Mask) -> float:
    return int(lungs[:, [0, -1]].sum(0).max()) / max(1, int(lungs.any(1).sum()))


def _doubts(name: str, found: Prediction) -> list[str]:
    entry, words = structure(name), name.replace("_", " ")
    smallest, largest = entry.area
    if not found.mask.any():
        return [f"no {words} found"] if smallest else []  # a site's own structure may well be absent
    doubts = []
    if found.confidence < entry.min_confidence:
        doubts.append(f"the model is unsure of the {words}")
    if not smallest < found.mask.mean() < largest:
        doubts.append(f"the mask of the {words} has an unlikely size")
    if entry.sides:
        smaller, larger = sorted(np.count_nonzero(side) for side in right_and_left(found.mask))
        if smaller < _MIN_SIDE * larger:
            doubts.append(f"one {entry.code.meaning.lower()} is missing or much smaller than the other")
    return doubts
