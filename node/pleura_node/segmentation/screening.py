"""The first look at a film, for training, adapting and segmenting alike: what it shows, which way up, and where.

Tags can lie, so the image decides. Only bundled weights take part, and nothing from any other film.
"""

from dataclasses import dataclass, replace
from functools import cache
from itertools import product

import numpy as np
import torch

from pleura_node.imaging.film import Film, Frame, Grey, Orientation, UnusableFile, resample
from pleura_node.imaging.header import claims_a_radiograph
from pleura_node.imaging.margins import without_flat_margins
from pleura_node.segmentation.predictor import bundled_predictor
from pleura_shared.model.screening import SIDE, ScreeningNetwork

MIRRORED = "it may be mirrored, or show dextrocardia"
_MIRROR = Orientation(flip_columns=True)
_TURNS = [Orientation(*flags) for flags in product((False, True), repeat=3)]  # in the network's order
_AFTER = np.array([[_TURNS.index(first.then(turn)) for turn in _TURNS] for first in _TURNS])

# Log-odds. Real films are seldom turned, mirrored or negative, and half of the phantoms are.
_FRONTAL, _FRONTAL_WHEN_MOVED, _SURELY_FRONTAL = 0.5, 1.5, 3.0
_SURELY_TURNED = _SURELY_NEGATIVE = 2.0
_SURELY_MIRRORED, _MIRRORED_BY_ITS_TAG, _PLAINLY_NOT_MIRRORED = 4.0, 2.0, -3.0
_SECOND_OPINION = 12.0  # what the segmenter's opinion of a mirror image is worth

_LUNG_WIDTH, _LUNG_HEIGHT, _LUNG_MIDDLE = 0.72, 0.68, 0.45  # as shares of a well-framed film
_MIN_ASPECT = 0.85  # height over width, of a frame round lungs that are short of breath
_WORTH_CROPPING = 0.8  # the share of a side that would be left
_OFF_CENTRE = 0.15  # of the width
_MAX_CROPS = 3
_MIN_FRAME = 32  # pixels


@dataclass(frozen=True)
class Screening:
    as_read: Film
    corrected: Film  # upright, positive and framed, with a doubt for each correction
    frontal: float  # the log-odds that it is a frontal chest

    @property
    def is_surely_frontal(self) -> bool:
        return self.frontal >= _SURELY_FRONTAL

    @property
    def is_frontal(self) -> bool:
        """A chest that is hard to read gets the benefit of the doubt only if its header does not speak against it."""
        header = self.as_read.header
        contradicted = self.as_read.doubts or (header is not None and not claims_a_radiograph(header))
        return self.is_surely_frontal if contradicted else self.frontal >= _FRONTAL

    def chest(self) -> Film:
        if not self.is_frontal:
            cause = next(iter(self.as_read.doubts), "it may be a lateral view, another body part, or too degraded")
            raise UnusableFile(f"it does not look like a frontal chest: {cause}")
        return self.corrected


@dataclass(frozen=True)
class _Glance:
    frontal: float
    negative: float
    turns: dict[Orientation, float]  # how strongly each is thought to bring the film upright
    lungs: Frame  # within the image that was looked at


def screen(film: Film) -> Screening:
    frame = without_flat_margins(film.grey)
    glance = _glance(frame.cut(film.grey))
    for _ in range(_MAX_CROPS):
        if not (closer := _closer(frame, glance, film.grey.shape)):
            break
        frame, glance = closer, _glance(closer.cut(film.grey))
    upright, frontal = _upright(replace(film, frame=frame), glance), glance.frontal
    if frontal < _FRONTAL and _is_chest_off_centre(upright):
        frontal = _FRONTAL  # it passes, but is never sure
    return Screening(film, upright, frontal)


@cache
def _network() -> ScreeningNetwork:
    return ScreeningNetwork.bundled()


def _glance(grey: Grey) -> _Glance:
    """The mean over all eight turns, half of them negative. That is steadier than one look, and still quick."""
    small = resample(grey, SIDE, SIDE)
    signs = np.array([1, -1, -1, 1, -1, 1, 1, -1], np.float32)  # the network standardises, so -1 inverts
    images = np.stack([sign * turn.upright(small) for sign, turn in zip(signs, _TURNS, strict=True)])
    frontal, negative, turn_logits, boxes = (part.numpy() for part in _network()(torch.from_numpy(images)[:, None]))
    votes = np.bincount(_AFTER.ravel(), turn_logits.ravel()) / len(_TURNS)
    lungs = [Frame(*box.tolist()).turned(turn.inverse()).edges for box, turn in zip(boxes, _TURNS, strict=True)]
    return _Glance(
        float(frontal.mean()),
        float((signs * negative).mean()),
        dict(zip(_TURNS, votes.tolist(), strict=True)),
        Frame(*np.mean(lungs, 0).tolist()),
    )


def _is_chest_off_centre(film: Film) -> bool:
    """The network knows chests that are roughly centred, so it is shown the film moved to each side."""
    small, shift = resample(film.frame.cut(film.grey), SIDE, SIDE), round(_OFF_CENTRE * SIDE)
    wide = np.pad(small, ((0, 0), (shift, shift)), mode="edge")
    return any(_glance(moved).frontal >= _FRONTAL_WHEN_MOVED for moved in (wide[:, :SIDE], wide[:, -SIDE:]))


def _closer(frame: Frame, glance: _Glance, shape: tuple[int, ...]) -> Frame | None:
    """A frame round the lungs, if they fill too little of this one."""
    turn = max(glance.turns, key=glance.turns.__getitem__)
    rows, columns = shape[::-1] if turn.transpose else shape
    outer = frame.turned(turn)
    lungs = outer.part(glance.lungs.turned(turn))
    width = max(lungs.width / _LUNG_WIDTH, _MIN_FRAME / columns)
    height = max(lungs.height / _LUNG_HEIGHT, _MIN_ASPECT * width * columns / rows)
    left, right = _narrowed(outer.left, outer.right, (lungs.left + lungs.right - width) / 2, width)
    top, bottom = _narrowed(outer.top, outer.bottom, (lungs.top + lungs.bottom) / 2 - _LUNG_MIDDLE * height, height)
    closer = Frame(left, top, right, bottom)
    return None if closer == outer else closer.turned(turn.inverse())


def _narrowed(low: float, high: float, start: float, length: float) -> tuple[float, float]:
    if length > _WORTH_CROPPING * (high - low):
        return low, high
    start = min(max(start, low), high - length)
    return start, start + length


def _upright(film: Film, glance: _Glance) -> Film:
    """A film is turned and inverted where it must be, but its left and right are changed only to undo a tag."""
    doubts, grey = [], film.grey
    rotations = {turn: max(vote, glance.turns[turn.then(_MIRROR)]) for turn, vote in glance.turns.items()}
    turn = max((turn for turn in _TURNS if not turn.mirrors), key=rotations.__getitem__)
    if rotations[turn] - rotations[Orientation()] < _SURELY_TURNED:
        turn = Orientation()
    else:
        doubts.append(f"it looks {'turned on its side' if turn.transpose else 'upside down'}, and was turned upright")
    if glance.negative > _SURELY_NEGATIVE:
        doubts.append("it looks like a negative, and was inverted")
        grey = 1 - grey
    film = _turned(replace(film, grey=grey), turn, *doubts)

    mirrored = _mirror_odds(film, glance.turns[turn.then(_MIRROR)] - glance.turns[turn])
    if film.orientation.mirrors and mirrored > _MIRRORED_BY_ITS_TAG:  # its pixels and its anatomy agree
        return _turned(film, _MIRROR, MIRRORED, "its orientation tag would have mirrored it, and was not followed")
    if mirrored > _SURELY_MIRRORED:
        return replace(film, frame=replace(film.frame, mirrored=True), doubts=(*film.doubts, MIRRORED))
    return film


def _turned(film: Film, turn: Orientation, *doubts: str) -> Film:
    return replace(
        film,
        grey=turn.upright(film.grey),
        orientation=film.orientation.then(turn),
        frame=film.frame.turned(turn),
        doubts=(*film.doubts, *doubts),
    )


def _mirror_odds(film: Film, first_opinion: float) -> float:
    """The segmenter has never seen a mirrored chest, so it is surer of the right way round. It is asked if in doubt."""
    if first_opinion < _PLAINLY_NOT_MIRRORED:
        return first_opinion
    image = film.small()
    return first_opinion + _SECOND_OPINION * (_log_doubt(image) - _log_doubt(_MIRROR.upright(image)))


def _log_doubt(image: Grey) -> float:
    confidences = np.array([found.confidence for found in bundled_predictor()(image).values()])
    return float(np.log(1 + 1e-6 - confidences).mean())
