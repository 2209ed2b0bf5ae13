"""The shapes of one chest: rib cage, diaphragm, heart and mediastinum."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from pleura_shared.phantom.canvas import Plane, blank, blur, ellipse, on_side, polygon, spline

RIGHT, LEFT = SIDES = (-1, 1)


@dataclass(frozen=True)
class Outlines:
    half_width: float  # of the rib cage, inside
    dome: dict[int, float]  # y of each side's diaphragm
    wall: dict[int, NDArray[np.floating]]  # each side's inner chest wall, from the apex down
    hilum_y: float
    cage: Plane
    abdomen: Plane
    heart: Plane
    mediastinum: Plane  # with the heart

    @property
    def air(self) -> Plane:
        """The cage above the diaphragm, with the lung that lies behind the heart."""
        return self.cage * (1 - self.abdomen)

    @property
    def lungs(self) -> Plane:
        return self.air * (1 - self.mediastinum)


def draw_outlines(rng: np.random.Generator) -> Outlines:
    half_width = rng.uniform(0.32, 0.39)
    height = float(np.clip(rng.normal(0.53, 0.085), 0.3, 0.72))  # low is a poor breath in, as at the bedside
    raised = rng.normal(0, 0.05) if rng.random() < 0.15 else 0
    dome = {RIGHT: height, LEFT: height + rng.normal(0.03, 0.018) + raised}
    barrel, flare = rng.uniform(-0.06, 0.08), rng.uniform(-0.02, 0.07)
    drop = rng.uniform(0.05, 0.12)
    wall, cage, abdomen = {}, blank(), blank()
    for side in SIDES:
        width = half_width * rng.normal(1, 0.025)
        wall[side] = _wall(rng, side, width, barrel + rng.normal(0, 0.015), flare)
        cage = np.maximum(cage, polygon([*wall[side], (0, 1.1), (0, 0.12)]))
        abdomen = np.maximum(abdomen, _below_diaphragm(rng, side, wall[side], dome[side], drop))
    heart, mediastinum, hilum_y = _heart_and_mediastinum(rng, half_width, dome)
    return Outlines(half_width, dome, wall, hilum_y, cage, abdomen, heart, mediastinum)


def _wall(rng: np.random.Generator, side: int, width: float, barrel: float, flare: float) -> NDArray[np.floating]:
    apex = rng.normal(0, 0.005) + (rng.uniform(0, 0.04) if rng.random() < 0.06 else 0)
    shares = [0.04, 0.14, rng.uniform(0.29, 0.36), 0.54 + barrel, 0.74 + barrel, 0.88 + barrel / 2, 0.96, 1 + flare, 1]
    heights = [apex + 0.09, apex + 0.022, apex, apex + 0.048, 0.15, 0.3, 0.48, 0.7, 1.05]
    return on_side(side, spline(np.stack([np.multiply(shares, width), heights], 1), samples=96))


def _below_diaphragm(rng: np.random.Generator, side: int, wall: NDArray[np.floating], y: float, drop: float) -> Plane:
    reach = abs(np.interp(y + drop, wall[24:, 1], wall[24:, 0]))
    drop *= rng.uniform(0.75, 1.25)
    inner = rng.uniform(0.0, 0.035)
    if rng.random() < 0.13:  # fluid or scarring blunts the angle, or climbs the wall
        lift = rng.uniform(0, 0.1) * (rng.random() < 0.4)
        rim = [(0.5, -lift), (0.8, 0.01 - lift), (0.95, -lift - rng.uniform(-0.01, 0.04)), (1.1, -lift - 0.07)]
    else:
        crest = rng.uniform(0.38, 0.55)
        rim = [(crest, 0), (0.76, drop * rng.uniform(0.2, 0.38)), (0.93, drop * 0.72), (1.0, drop * 1.1), (1.1, 0.3)]
    line = spline([(share * reach, y + dy) for share, dy in [(-0.03, inner * 1.5), (0.18, inner * 0.5), *rim]])
    return polygon(on_side(side, [*line, (0.6, line[-1, 1]), (0.6, 1.1), (line[0, 0], 1.1)]))


def _heart_and_mediastinum(
    rng: np.random.Generator, half_width: float, dome: dict[int, float]
) -> tuple[Plane, Plane, float]:
    uniform = rng.uniform
    base = dome[RIGHT]
    enlarged = uniform(0.04, 0.18) * (rng.random() < 0.15)
    ratio = rng.normal(0.465 - 0.45 * (base - 0.54) + enlarged, 0.05)  # a high diaphragm widens the heart
    span = 2 * half_width * np.clip(ratio, 0.33, 0.74)
    right = -max(0.055, span * uniform(0.2, 0.38), span - 0.93 * half_width)
    top = base * uniform(0.48, 0.57)
    tall = base - top
    floor = min(dome[LEFT], base + 0.07) + uniform(0, 0.026)
    belly = uniform(-0.04, 0.05)  # how far the left border bulges

    def across(share: float) -> float:
        return float(right + share * span)

    upper_right = (across(uniform(0.09, 0.16)), top + tall * uniform(0.12, 0.24))
    upper_left = (across(uniform(0.58, 0.68) + belly), top + tall * uniform(0.12, 0.22))
    border = [
        upper_right,
        (across(0.015), top + tall * 0.56),
        (across(uniform(0, 0.02)), top + tall * 0.85),
        (across(uniform(0.04, 0.1)), base + uniform(0.015, 0.035)),
        (across(0.48), (base + 2 * floor) / 3 + uniform(0.012, 0.03)),
        (across(0.9), floor + 0.003),
        (across(1), floor - tall * uniform(0.1, 0.26)),
        (across(0.85 + belly), top + tall * 0.56),
        upper_left,
        (across(uniform(0.3, 0.42)), top - uniform(-0.005, 0.02)),
    ]
    heart = polygon(spline(np.array(border) + rng.normal(0, 0.002, (10, 2)), closed=True, samples=96))

    narrow = uniform(0.023, 0.042) + (uniform(0, 0.055) if rng.random() < 0.25 else 0)
    arch = top - uniform(0.08, 0.115) * (base / 0.54)
    waist = (arch + top) / 2 + 0.02
    right_edge = [(-narrow * 1.2, -0.05), (-narrow, 0.05), (-narrow * uniform(0.9, 1.3), arch - 0.02)]
    right_edge += [(min(-narrow, upper_right[0] * uniform(0.7, 1.1)), waist), upper_right, (across(0.12), base + 0.1)]
    left_edge = [(narrow * 1.2, -0.05), (narrow, 0.05), (narrow * uniform(0.9, 1.4), arch - 0.03)]
    left_edge += [(max(narrow, upper_left[0] * uniform(0.55, 0.85)), waist), upper_left, (across(0.7), base + 0.1)]
    vessels = polygon([*spline(right_edge), *spline(left_edge)[::-1]])
    knuckle = ellipse(narrow * 0.8, arch + 0.015, uniform(0.028, 0.062), uniform(0.038, 0.055))
    solid = np.maximum.reduce([heart, vessels, knuckle])
    if rng.random() < 0.35:  # a fat pad fills the angle between the apex and the diaphragm
        pad = [(across(0.9), floor - uniform(0.06, 0.12)), (across(1) + uniform(0.01, 0.05), floor + 0.02), (0, floor)]
        solid = np.maximum(solid, polygon(pad))
    return heart, (blur(solid, 0.007) > 0.47).astype(np.float32), top
