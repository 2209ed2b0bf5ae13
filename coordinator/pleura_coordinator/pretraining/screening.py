"""Training the screening network, on phantom chests and on other drawn body parts."""

from collections.abc import Callable
from functools import lru_cache
from pathlib import Path

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from pleura_coordinator.pretraining.muon import Optimiser
from pleura_shared.files import prepare_output
from pleura_shared.model.screening import SIDE, Screened, ScreeningNetwork
from pleura_shared.phantom import STRUCTURES, Body, Scanner, draw_chest, pose
from pleura_shared.phantom.canvas import Plane, clouds
from pleura_shared.phantom.other_parts import draw_other_part
from pleura_shared.progress import track

STEPS = 6000
CHESTS, OTHERS = 14, 6  # exposures a step
TURNS = 3  # of each exposure, for turning is free and exposing is not
STEPS_A_BODY, POOL = 3, 500
_EXPOSED_SIDE = 144  # larger than the network's, so that fine detail is averaged as a real film's is
_BOX_WEIGHT = 8.0


def pretrain_screening(out: Path, steps: int = STEPS, seed: int = 0) -> None:
    prepare_output(out)
    network = ScreeningNetwork(seed)
    optimiser = Optimiser(network, ("stem", "stages"), steps)
    chest = lru_cache(2 * POOL)(lambda number: _lungs_alone(draw_chest(np.random.default_rng([seed, 2, number]))))
    other = lru_cache(2 * POOL)(lambda number: draw_other_part(np.random.default_rng([seed, 3, number])))
    for step in track(range(steps), "Pretraining the screening network", steps):
        films, truth = _batch(chest, other, CHESTS + step // STEPS_A_BODY, np.random.default_rng([seed, 4, step]))
        optimiser.descend(_loss(network(films), truth), step)
    network.save(out, f"Pretrained on drawn phantoms for {steps} steps, with seed {seed}.")


def _lungs_alone(body: Body) -> Body:
    return Body(body.attenuation, body.masks[[STRUCTURES.index("lungs")]])


def _batch(
    chest: Callable[[int], Body], other: Callable[[int], Body], newest: int, rng: np.random.Generator
) -> tuple[Tensor, Screened]:
    """Films, and the right answers: 0 or 1 for each logit, and the index of the turn."""
    numbers = rng.integers(max(0, newest - POOL), newest, CHESTS + OTHERS).tolist()
    bodies = [*map(chest, numbers[:CHESTS]), *map(other, numbers[CHESTS + 1 :]), _part_of(chest(numbers[CHESTS]), rng)]
    films, answers = [], []
    for body in bodies:
        planes = _on_plate(_exposed(body, rng), rng)
        for turn in rng.choice(8, TURNS, replace=False).tolist():
            film, lungs = _turned_away(planes, turn)
            negative = rng.random() < 0.4
            left, top, width, height = cv2.boundingRect((lungs > 0.5).astype(np.uint8))
            box = np.array([left, top, left + width, top + height], np.float32) / SIDE
            films.append(1 - film if negative else film)
            answers.append((np.float32(len(body.masks)), np.float32(negative), turn, box))
    truth = Screened(*(torch.from_numpy(np.array(column)) for column in zip(*answers, strict=True)))
    return torch.from_numpy(np.stack(films))[:, None], truth


def _part_of(chest: Body, rng: np.random.Generator) -> Body:
    """A shoulder, one side's ribs, the neck or the upper abdomen. They stop the network from going by texture."""
    side = len(chest.attenuation)
    across, down = ((0.27, 0.3), (0.73, 0.3), (0.28, 0.5), (0.72, 0.5), (0.5, 0.12), (0.5, 0.92))[rng.integers(6)]
    size = int(side * rng.uniform(0.4, 0.55))
    part = cv2.getRectSubPix(chest.attenuation, (size, size), (across * side, down * side))
    return Body(cv2.resize(part, (side, side)), chest.masks[:0])


def _exposed(body: Body, rng: np.random.Generator) -> Plane:
    """(side, side, 2): a film and its lungs."""
    nearness = rng.uniform(0.5, 1) if rng.random() < 0.25 else 1.0
    posed = pose(body, rng, _EXPOSED_SIDE, nearness=nearness)
    film = Scanner.random(rng).expose(posed.attenuation, rng) ** np.exp(rng.normal(0, 0.25))
    return np.dstack([film, posed.masks.sum(0)]).astype(np.float32)


def _on_plate(planes: Plane, rng: np.random.Generator) -> Plane:
    """At the network's size. Some fill only part of the plate, and the rest is scatter, noise or a label."""
    if rng.random() > 0.25:
        return cv2.resize(planes, (SIDE, SIDE), interpolation=cv2.INTER_AREA)
    rows, columns = np.minimum(SIDE, SIDE * rng.uniform(0.3, 1) * rng.uniform(0.85, 1.25, 2)).astype(int)
    top, left = rng.integers(SIDE - rows + 1), rng.integers(SIDE - columns + 1)
    level = rng.choice([0, 0.05, 1, rng.random()])
    ground = level + rng.uniform(0, 0.08) * clouds(rng, 4, SIDE) + rng.uniform(0, 0.03) * clouds(rng, SIDE, SIDE)
    for x, y in rng.integers(0, SIDE, (rng.integers(4), 2)).tolist():
        cv2.rectangle(ground, (x, y), (x + int(rng.integers(2, 25)), y + 3), (rng.random(),), cv2.FILLED)
    plate = np.dstack([ground.clip(0, 1), np.zeros_like(ground)]).astype(np.float32)
    plate[top : top + rows, left : left + columns] = cv2.resize(planes, (columns, rows), interpolation=cv2.INTER_AREA)
    return plate


def _turned_away(planes: Plane, turn: int) -> Plane:
    """(2, side, side), such that `turn` brings them upright again."""
    flipped = planes[:: -1 if turn & 2 else 1, :: -1 if turn & 1 else 1]
    return np.ascontiguousarray(flipped.T if turn & 4 else np.moveaxis(flipped, 2, 0))


def _loss(found: Screened, truth: Screened) -> Tensor:
    chests = truth.frontal > 0
    return (
        functional.binary_cross_entropy_with_logits(found.frontal, truth.frontal)
        + functional.binary_cross_entropy_with_logits(found.negative[chests], truth.negative[chests])
        + functional.cross_entropy(found.turn[chests], truth.turn[chests])
        + _BOX_WEIGHT * functional.l1_loss(found.lungs[chests], truth.lungs[chests])
    )
