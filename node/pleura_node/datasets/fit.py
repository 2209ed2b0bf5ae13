"""Checks each mask against its film, for what no file says: that it is flipped, turned or inverted.

Only the bundled weights judge, and they have seen no patient. So one patient's films never decide about another's.
"""

from dataclasses import dataclass
from functools import cache
from itertools import product
from threading import Lock

import numpy as np
import torch

from pleura_node.datasets.errors import BadLabel
from pleura_node.datasets.names import same_organ
from pleura_node.imaging.film import Film, Grey, InputFormat, Mask, Orientation
from pleura_node.metrics import jaccard
from pleura_node.segmentation.predictor import Predictor
from pleura_shared.structures import DEFAULT, KNOWN

_AS_IT_IS = Orientation()
TURNS = {
    Orientation(flip_columns=True): "flipped left to right",
    Orientation(flip_rows=True): "flipped upside down",
    Orientation(flip_rows=True, flip_columns=True): "turned by 180°",
    Orientation(transpose=True, flip_columns=True): "turned 90° clockwise",
    Orientation(transpose=True, flip_rows=True): "turned 90° anticlockwise",
    Orientation(transpose=True): "transposed",
    Orientation(transpose=True, flip_rows=True, flip_columns=True): "transposed and turned by 180°",
}

# Shares of the film's border. A structure that a site makes up could be as large as the body.
_MAX_BORDER, _MAX_BORDER_IF_MADE_UP = 0.75, 0.95
# The model's confidence. Pictures of other things seldom reach the first, and chests the wrong way up the second.
_A_CHEST, _AN_UPRIGHT_CHEST = 0.9, 0.93
_AS_CONFIDENT = 0.02
# Jaccard indices. To be plainly better, a turn must fit well, gain this much, and leave only this share of the misfit.
_MIN_FIT, _MIN_FIT_IF_MADE_UP = 0.6, 0.75
_MIN_GAIN = 0.04
_MAX_MISFIT_LEFT = 0.8

_loading = Lock()


@dataclass(frozen=True)
class _Reading:
    """What the model finds with the film held one way, brought back to the way that the film lies."""

    masks: dict[str, Mask]
    confidence: float


def check_masks(film: Film, masks: dict[str, Mask]) -> None:
    """Raises `BadLabel` if a mask is plainly inverted, flipped or turned. `masks` are on the film's stored grid."""
    if not masks:
        return
    with _loading:
        predictor = _bundled()
    image = film.small(predictor.input_format)
    squares = {name: _square(film, mask, predictor.input_format) for name, mask in masks.items()}
    for name, mask in squares.items():
        if _is_inverted(name, mask):
            raise BadLabel(f"its mask of the {name} looks inverted, for it covers the film's border; outside must be 0")

    first = _read(predictor, image, _AS_IT_IS)
    if first.confidence >= _AN_UPRIGHT_CHEST and not any(_better_turn(*one, [first]) for one in squares.items()):
        return
    readings = _surest_readings(predictor, image)
    for name, mask in squares.items():
        if turn := _better_turn(name, mask, readings):
            raise BadLabel(f"its mask of the {name} fits the film plainly better {TURNS[turn]}; save it the film's way")


@cache
def _bundled() -> Predictor:
    with torch.random.fork_rng(devices=[]):  # building a network draws from the caller's generator
        return Predictor.load(None)


def _square(film: Film, stored: Mask, input_format: InputFormat) -> Mask:
    return film.small_mask(stored, input_format) > 127


def _is_inverted(name: str, mask: Mask) -> bool:
    border = np.concatenate([mask[0], mask[-1], mask[:, 0], mask[:, -1]])
    return bool(border.mean() > (_MAX_BORDER if name in KNOWN else _MAX_BORDER_IF_MADE_UP))


def _read(predictor: Predictor, image: Grey, turn: Orientation) -> _Reading:
    found = predictor(turn.upright(image))
    masks = {name: turn.stored(prediction.mask) for name, prediction in found.items()}
    return _Reading(masks, float(np.mean([found[name].confidence for name in DEFAULT])))


def _surest_readings(predictor: Predictor, image: Grey) -> list[_Reading]:
    """The film may itself be turned, mirrored or negative. There are none if it shows no chest whichever way."""
    readings = [_read(predictor, grey, turn) for grey, turn in product((image, 1 - image), (_AS_IT_IS, *TURNS))]
    surest = max(reading.confidence for reading in readings)
    if surest < _A_CHEST:
        return []
    return [reading for reading in readings if reading.confidence >= surest - _AS_CONFIDENT]


def _better_turn(name: str, mask: Mask, readings: list[_Reading]) -> Orientation | None:
    references = [found for reading in readings for found in _comparable(name, reading.masks)]
    if not references:
        return None
    fits = {turn: max(jaccard(turn.upright(mask), found) for found in references) for turn in (_AS_IT_IS, *TURNS)}
    best = max(TURNS, key=fits.__getitem__)
    fits_well = fits[best] >= (_MIN_FIT if name in KNOWN else _MIN_FIT_IF_MADE_UP)
    gains = fits[best] - fits[_AS_IT_IS] >= _MIN_GAIN
    mends_much = 1 - fits[best] <= _MAX_MISFIT_LEFT * (1 - fits[_AS_IT_IS])
    return best if fits_well and gains and mends_much else None


def _comparable(name: str, found: dict[str, Mask]) -> list[Mask]:
    """The model's masks of the same organ, by whichever convention; or all, so that the nearest can serve."""
    return [mask for other, mask in found.items() if same_organ(name, other)] or list(found.values())
