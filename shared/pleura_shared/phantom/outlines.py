"""The shapes of one chest: rib cage, diaphragm, heart and mediastinum."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from pleura_shared.phantom.canvas import Plane, X, Y, blank, blur, ellipse, on_side, polygon, ramp, spline

RIGHT, LEFT = SIDES = (-1, 1)
_CHILDREN = 0.22  # the share of chests that are a small child's


@dataclass(frozen=True)
class Mediastinum:
    heart: Plane
    cardiac: Plane  # the heart and great vessels, to the top of the aortic arch
    shadow: Plane  # all that displaces lung between the two sides
    hilum_y: float
    shift: float  # along x, of what lies well in front of the spine


@dataclass(frozen=True)
class Outlines:
    child: bool
    half_width: float  # of the rib cage, inside
    dome: dict[int, float]  # y of each side's diaphragm
    wall: dict[int, NDArray[np.floating]]  # each side's inner chest wall, from the apex down
    from_spine: Plane  # the distance from the spine's axis, in half widths of a vertebra
    cage: Plane
    abdomen: Plane  # with any pleural fluid
    mediastinum: Mediastinum

    @property
    def hilum_y(self) -> float:
        return self.mediastinum.hilum_y

    @property
    def air(self) -> Plane:
        """The cage above the diaphragm, with the lung that lies behind the heart."""
        return self.cage * (1 - self.abdomen)

    @property
    def lungs(self) -> Plane:
        """As they are labelled: out to the ribs, a little beyond where the air seems to end."""
        return (blur(self.cage, 0.006) > 0.26) * (1 - self.abdomen) * (1 - self.mediastinum.shadow)

    @property
    def whole_lungs(self) -> Plane:
        """With all that lies behind the heart, the aortic arch and a child's thymus."""
        if self.child:  # its apices end below the first ribs, and more lung shows behind its domes
            return self.cage * (blur(self.abdomen, 0.012) < 0.78) * (Y > 0.024) * (self.from_spine > 1.2)
        gap = 1.27 + 0.2 * (X < 0) * ramp(Y, self.hilum_y + 0.08, self.hilum_y - 0.1)
        return self.air * np.maximum(self.from_spine > gap, self.lungs * (self.from_spine > 1.1))


def draw_outlines(rng: np.random.Generator) -> Outlines:
    uniform = rng.uniform
    child = bool(rng.random() < _CHILDREN)
    half_width = uniform(0.32, 0.39)
    height = float(
        np.clip(rng.normal(0.57 if child else 0.53, 0.085), 0.3, 0.75)
    )  # low is a poor breath in, as at the bedside
    raised = rng.normal(0, 0.05) if rng.random() < 0.15 else 0
    dome = {RIGHT: height, LEFT: height + rng.normal(0.03, 0.018) + raised}
    rotation = rng.normal(0, 0.028 if child or rng.random() < 0.2 else 0.004)  # about the spine, as in bed
    barrel, flare = uniform(-0.06, 0.08), uniform(-0.02, 0.07)
    drop = uniform(0.05, 0.12)
    if child:  # a bell
        barrel, flare = uniform(-0.13, 0.04), uniform(0, 0.1)
    wall, cage, abdomen = {}, blank(), blank()
    for side in SIDES:
        width = half_width * rng.normal(1, 0.025) + side * rotation
        wall[side] = _wall(rng, side, width, barrel + rng.normal(0, 0.015), flare)
        cage = np.maximum(cage, polygon([*wall[side], (0, 1.1), (0, 0.12)]))
        abdomen = np.maximum(abdomen, _below_diaphragm(rng, side, wall[side], dome[side], drop))
    mediastinum = _mediastinum(rng, half_width, dome, rotation, child)
    return Outlines(child, half_width, dome, wall, _from_spine(rng, child), cage, abdomen, mediastinum)


def _from_spine(rng: np.random.Generator, child: bool) -> Plane:
    sway = 0.02 if rng.random() < 0.1 else 0.005
    axis = np.interp(Y, *spline([(y, rng.normal(0, sway)) for y in (-0.4, 0, 0.3, 0.6, 1.1)]).T).astype(np.float32)
    half_width = rng.uniform(0.036, 0.048) * (1 + (0.15 if child else 0.35) * Y)
    return np.asarray(np.abs(X - axis) / half_width, np.float32)


def _wall(rng: np.random.Generator, side: int, width: float, barrel: float, flare: float) -> NDArray[np.floating]:
    apex = rng.normal(0, 0.005) + (rng.uniform(0, 0.04) if rng.random() < 0.06 else 0)
    shares = [0.04, 0.14, rng.uniform(0.29, 0.36), 0.54 + barrel, 0.74 + barrel, 0.88 + barrel / 2, 0.96, 1 + flare, 1]
    heights = [apex + 0.09, apex + 0.022, apex, apex + 0.048, 0.15, 0.3, 0.48, 0.7, 1.05]
    return on_side(side, spline(np.stack([np.multiply(shares, width), heights], 1), samples=96))


def _below_diaphragm(rng: np.random.Generator, side: int, wall: NDArray[np.floating], y: float, drop: float) -> Plane:
    reach = abs(np.interp(y + drop, wall[24:, 1], wall[24:, 0]))
    drop *= rng.uniform(0.75, 1.25)
    inner = rng.uniform(0.0, 0.035)
    if rng.random() < 0.03:  # a large effusion, with its meniscus
        lift = rng.uniform(0.05, 0.4) * y
        inner -= lift * rng.uniform(0.3, 0.65)
        rim = [(0.5, -lift), (0.8, -lift - 0.02), (0.95, -lift - 0.06), (1.1, -lift - 0.14)]
    elif rng.random() < 0.11:  # fluid or scarring blunts the angle, or climbs the wall
        lift = rng.uniform(0, 0.1) * (rng.random() < 0.4)
        rim = [(0.5, -lift), (0.8, 0.01 - lift), (0.95, -lift - rng.uniform(-0.01, 0.04)), (1.1, -lift - 0.07)]
    else:
        crest = rng.uniform(0.38, 0.55)
        rim = [(crest, 0), (0.76, drop * rng.uniform(0.2, 0.38)), (0.93, drop * 0.72), (1.0, drop * 1.1), (1.1, 0.3)]
    line = spline([(share * reach, y + dy) for share, dy in [(-0.03, inner * 1.5), (0.18, inner * 0.5), *rim]])
    return polygon(on_side(side, [*line, (0.6, line[-1, 1]), (0.6, 1.1), (line[0, 0], 1.1)]))


def _mediastinum(
    rng: np.random.Generator, half_width: float, dome: dict[int, float], rotation: float, child: bool
) -> Mediastinum:
    uniform = rng.uniform
    base = dome[RIGHT]
    enlarged = uniform(0.04, 0.18) * (rng.random() < 0.15) + 0.045 * child
    ratio = rng.normal(0.465 - 0.45 * (base - 0.54) + enlarged, 0.05)  # a high diaphragm widens the heart
    span = 2 * half_width * np.clip(ratio, 0.33, 0.74)
    right = -max(0.055, span * uniform(0.2, 0.38) + 0.012 * child - rotation, span - 0.93 * half_width)
    top = base * uniform(0.48, 0.57)
    tall = base - top
    floor = min(dome[LEFT], base + 0.07) + uniform(-0.003, 0.022)
    belly = uniform(-0.04, 0.05)  # how far the left border bulges

    def across(share: float) -> float:
        return float(right + share * span)

    upper_right = (across(uniform(0.08, 0.15)), top + tall * uniform(0.06, 0.2))
    upper_left = (across(uniform(0.58, 0.68) + belly), top + tall * uniform(0.12, 0.22))
    border = [
        upper_right,
        (across(0.015), top + tall * 0.56),
        (across(uniform(0, 0.025)), top + tall * 0.82),
        (across(uniform(0.06, 0.13)), base + uniform(0.01, 0.03)),
        (across(0.48), (base + 2 * floor) / 3 + uniform(0.012, 0.03)),
        (across(0.9), floor + 0.003),
        (across(1), floor - tall * uniform(0.1, 0.26)),
        (across(0.85 + belly), top + tall * 0.56),
        upper_left,
        (across(uniform(0.26, 0.38)), top - uniform(0.01, 0.032)),
    ]
    heart = polygon(spline(np.array(border) + rng.normal(0, 0.002, (10, 2)), closed=True, samples=96))

    narrow = uniform(0.023, 0.042) + (uniform(0, 0.055) if rng.random() < 0.25 else 0)
    arch = top - uniform(0.08, 0.115) * (base / 0.54)
    waist = (arch + top) / 2 + 0.02
    shift = 0.6 * rotation
    wide = {side: narrow + side * shift / 2 + child * uniform(0, 0.07) for side in SIDES}  # a child has a thymus
    right_edge = [(-narrow * 1.2, -0.05), (-narrow, 0.05), (-wide[RIGHT] * uniform(0.9, 1.3), arch - 0.02)]
    right_edge += [(min(-wide[RIGHT], upper_right[0] * uniform(0.7, 1.1) - child * uniform(0, 0.05)), waist)]
    right_edge += [upper_right, (across(0.12), base + 0.1)]
    left_edge = [(narrow * 1.2, -0.05), (narrow, 0.05), (wide[LEFT] * uniform(0.9, 1.4), arch - 0.03)]
    left_edge += [(max(wide[LEFT], upper_left[0] * (uniform(0.55, 0.85) + 0.2 * child)), waist)]
    left_edge += [upper_left, (across(0.7), base + 0.1)]
    vessels = polygon([*spline(right_edge), *spline(left_edge)[::-1]])
    knuckle = ellipse(narrow * 0.8, arch + 0.015, uniform(0.028, 0.062) * (0.5 if child else 1), uniform(0.038, 0.055))
    solid = np.maximum.reduce([heart, vessels, knuckle])
    under_arch = (arch - 0.048 + 9 * (X - 0.8 * narrow) ** 2 < Y) & (top + 0.5 * tall > Y)
    cardiac = np.maximum(heart, (blur(solid, 0.008) > 0.42 - 0.1 * (X > 0)) * under_arch)
    if not child and rng.random() < 0.35:  # a fat pad fills the angle between the apex and the diaphragm
        pad = [(across(0.9), floor - uniform(0.06, 0.12)), (across(1) + uniform(0.01, 0.05), floor + 0.02), (0, floor)]
        solid = np.maximum(solid, polygon(pad))
    return Mediastinum(heart, _rounded(cardiac), _rounded(solid), top, shift)


def _rounded(shape: Plane) -> Plane:
    return (blur(shape, 0.007) > 0.47).astype(np.float32)
