"""Checks each mask against its film, for what no file says: that it is flipped, turned or inverted.

Only the bundled weights judge, and they have seen no patient. So one patient's films never decide about another's.
"""

from dataclasses import dataclass, replace

import numpy as np

from pleura_node.datasets.errors import BadLabel
from pleura_node.datasets.names import same_organ
from pleura_node.imaging.film import GREY, Film, Frame, Mask, Orientation
from pleura_node.metrics import jaccard
from pleura_node.segmentation.predictor import bundled_predictor
from pleura_node.segmentation.screening import Screening
from pleura_shared.model.dimensions import SIDE
from pleura_shared.structures import KNOWN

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
# Jaccard indices. To be plainly better, a turn must fit well, gain this much, and leave only this share of the misfit.
_MIN_FIT, _MIN_FIT_IF_MADE_UP = 0.6, 0.75
_MIN_GAIN = 0.04
_MAX_MISFIT_LEFT = 0.8


@dataclass(frozen=True)
class _Reading:
    """What the model finds, on the whole upright film."""

    masks: dict[str, Mask]
    confidence: float


def check_masks(screening: Screening, masks: dict[str, Mask]) -> None:
    """Raises `BadLabel` if a mask is plainly inverted, flipped or turned. `masks` are on the film's stored grid."""
    film = screening.corrected
    whole = replace(film, frame=Frame())
    squares = {name: whole.small_mask(mask, GREY) > 127 for name, mask in masks.items()}
    for name, mask in squares.items():
        if _is_inverted(name, mask):
            raise BadLabel(f"its mask of the {name} looks inverted, for it covers the film's border; outside must be 0")
    if not (masks and screening.is_frontal):
        return

    first = _read(film)
    if not any(_better_turn(name, mask, [first]) for name, mask in squares.items()):
        return
    mirrored = _read(replace(film, frame=replace(film.frame, mirrored=not film.frame.mirrored)))
    may_be_mirrored = mirrored.confidence > first.confidence  # the film itself, and its mask rightly with it
    readings = [first, mirrored] if may_be_mirrored else [first]
    for name, mask in squares.items():
        if turn := _better_turn(name, mask, readings):
            raise BadLabel(f"its mask of the {name} fits the film plainly better {TURNS[turn]}; save it the film's way")


def _is_inverted(name: str, mask: Mask) -> bool:
    border = np.concatenate([mask[0], mask[-1], mask[:, 0], mask[:, -1]])
    return bool(border.mean() > (_MAX_BORDER if name in KNOWN else _MAX_BORDER_IF_MADE_UP))


def _read(film: Film) -> _Reading:
    found = bundled_predictor()(film.small())
    masks = {name: replace(one, frame=film.frame).at_size(SIDE, SIDE) for name, one in found.items()}
    return _Reading(masks, float(np.mean([one.confidence for one in found.values()])))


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
