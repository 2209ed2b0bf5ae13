"""Bones, and the soft tissue around the rib cage."""

import numpy as np
from numpy.typing import NDArray

from pleura_shared.phantom.canvas import (
    Plane,
    Points,
    X,
    Y,
    blank,
    blur,
    clouds,
    ellipse,
    on_side,
    polygon,
    ramp,
    spline,
    strokes,
    thickness,
)
from pleura_shared.phantom.outlines import SIDES, Outlines


def draw_body(rng: np.random.Generator, outlines: Outlines) -> tuple[Plane, Plane]:
    """The thickness of soft tissue, about 1 in the trunk, and of bone, about 1 in a rib."""
    uniform = rng.uniform
    half = outlines.half_width
    fat, neck, shoulder = uniform(0.035, 0.16), uniform(0.09, 0.15), uniform(-0.07, 0.04)
    reach, hang = uniform(0.1, 0.4), -0.3 if rng.random() < 0.15 else uniform(0.3, 0.9)
    hollow = uniform(0.1, 0.65)
    trunk, arms, bones = blank(), blank(), _ribs(rng, outlines, hollow)
    collar_y, collar_rise = uniform(0.04, 0.14), uniform(0.02, 0.13)
    for side in SIDES:
        skin = [(neck * 1.2, -0.4), (neck, shoulder - 0.13), (neck + 0.07, shoulder - 0.045), (half, shoulder + 0.01)]
        skin += [(half + fat + 0.05, shoulder + 0.12), (half + fat, 0.38), (half + fat * uniform(0.5, 1), 0.7)]
        skin += [(half + fat * uniform(0, 1.3), 1.1)]
        trunk = np.maximum(trunk, polygon(on_side(side, [*spline(skin), (-0.02, 1.1), (-0.02, -0.4)])))
        joint = (half + uniform(0.05, 0.1), shoulder + 0.13)
        arm = on_side(side, [joint, (joint[0] + reach, hang + rng.normal(0, 0.05))])
        arms += strokes([(arm, uniform(0.14, 0.21), 1)])
        bones += 1.5 * _tubes([(arm, 0.05)], hollow) + ellipse(side * joint[0], joint[1], 0.055, 0.055)
        y = collar_y + rng.normal(0, 0.006)
        collar = [(0.045, y), (0.13, y - collar_rise * 0.3), (0.26, y - collar_rise * 0.85)]
        collar += [(half + 0.05, y - collar_rise)]
        bones += uniform(0.9, 2.2) * _tubes([(on_side(side, spline(collar)), uniform(0.024, 0.036))], hollow)
        edge = half * uniform(0.58, 1.0)
        blade = [(edge, 0.06), (half + 0.05, 0.09), (half + 0.02, 0.24), (edge + 0.07, 0.42), (edge + 0.01, 0.26)]
        bones += uniform(0.2, 1.0) * polygon(on_side(side, spline(blade, closed=True)))
    tissue = thickness(trunk, uniform(0.08, 0.25)) * (0.5 + 0.5 * ramp(Y, shoulder - 0.12, uniform(0.1, 0.3)))
    tissue = np.maximum(tissue, thickness(arms, 0.09) * uniform(0.4, 0.75))
    tissue = blur(tissue, 0.005) * (1 + uniform(-0.05, 0.3) * ramp(Y, 0.3, 0.8))
    tissue += _overlying_tissue(rng, outlines) * ramp(tissue, 0, 0.4)
    return tissue, blur(bones, uniform(0.002, 0.004)) * ramp(tissue, 0, 0.2)


def draw_spine(rng: np.random.Generator) -> Plane:
    """Vertebrae with their discs, pedicles and spinous processes."""
    sway = 0.02 if rng.random() < 0.1 else 0.005
    axis = np.interp(Y, *spline([(y, rng.normal(0, sway)) for y in (-0.4, 0, 0.3, 0.6, 1.1)]).T).astype(np.float32)
    offset = np.abs(X - axis) / (rng.uniform(0.034, 0.05) * (1 + 0.35 * Y))
    level = np.cos(rng.uniform(105, 135) * (Y - 0.2 * Y * Y) + rng.uniform(0, 7))
    discs = rng.uniform(0.05, 0.4) * ramp(level, 0.4, 1)
    detail = (ramp(offset, 0.25, 0.05) + ramp(np.abs(offset - 0.7), 0.25, 0.05)) * ramp(level, 0.3, -0.6)
    processes = rng.uniform(0, 0.5) * ramp(offset, 2.1, 1.0) * (0.6 - 0.4 * level)
    return np.maximum(ramp(offset, 1.15, 0.85) * (1 - discs + rng.uniform(0, 0.3) * detail), processes)


def _tubes(lines: list[tuple[Points, float]], hollow: float) -> Plane:
    """Long bones, whose cortex is denser than their marrow."""
    cortex = strokes((points, width, 1) for points, width in lines)
    return cortex - hollow * blur(strokes((points, width * 0.5, 1) for points, width in lines), 0.003)


def _arc(corners: Points) -> NDArray[np.floating]:
    """A cubic Bézier curve: quicker than a spline, which matters for forty ribs."""
    t = np.linspace(0, 1, 14)[:, None]
    return np.hstack([(1 - t) ** 3, 3 * t * (1 - t) ** 2, 3 * t * t * (1 - t), t**3]) @ np.asarray(corners)


def _ribs(rng: np.random.Generator, outlines: Outlines, hollow: float) -> Plane:
    uniform = rng.uniform
    gap = outlines.dome[-1] / uniform(7.8, 9.6) * 0.6 + 0.027
    width, slope, first = uniform(0.018, 0.031), uniform(0.035, 0.12), uniform(-0.025, 0)
    back: list[tuple[Points, float]] = []
    front: list[tuple[Points, float]] = []
    edges = []
    for side in SIDES:
        wall = outlines.wall[side][24:]
        edges.append((wall[wall[:, 1] < outlines.dome[side] + 0.25] + (side * 0.01, -0.006), 0.014, 1.0))
        for rib in range(12):
            y = first + gap * rib * (0.68 + 0.032 * rib) + rng.normal(0, 0.003)
            turn = y + slope * (0.6 + 0.06 * rib)
            x = (abs(np.interp(turn, wall[:, 1], wall[:, 0])) + 0.012) * (1 if rib < 10 else 0.8)
            behind = [(0.035, y + 0.014), (x * 0.35, y - 0.03), (x * 0.88, y + slope * 0.1), (x, turn)]
            back.append((on_side(side, _arc(behind)), width * (0.75 + 0.035 * rib)))
            if rib < 8:
                end = (x * uniform(0.35, 0.6), turn + uniform(0.13, 0.17) * (0.65 + 0.08 * rib))
                ahead = [(x, turn), (x + 0.02, turn + 0.06), (x * 0.85, end[1] - 0.03), end]
                front.append((on_side(side, _arc(ahead)), width * 1.1))
    fading = 0.25 + 0.75 * ramp(np.abs(X), 0.08, outlines.half_width)
    ribs = _tubes(back, hollow) * (1 - uniform(0.2, 0.8) * blur(outlines.abdomen, 0.03))
    ribs += uniform(0.3, 0.9) * fading * _tubes(front, hollow / 2)
    return ribs + uniform(0.2, 1.8) * blur(strokes(edges), 0.004) * (1 + 0.25 * clouds(rng, 24))


def _overlying_tissue(rng: np.random.Generator, outlines: Outlines) -> Plane:
    """Breasts or pectoral muscles, hollows and skin folds: edges and shadows that are not the lung's."""
    uniform = rng.uniform
    tissue = blank()
    breasts = rng.random() < 0.5
    lower = outlines.dome[-1] + uniform(-0.1, 0.16) if breasts else uniform(0.3, 0.45)
    density, edge = (uniform(0.05, 0.28), uniform(0.04, 0.3)) if breasts else (uniform(0, 0.12), uniform(0.3, 0.8))
    for side in SIDES:
        y = lower + rng.normal(0, 0.012)
        mound = ellipse(side * outlines.half_width * uniform(0.68, 0.85), y - 0.2, uniform(0.16, 0.23), 0.2, edge)
        tissue += density * uniform(0.8, 1.2) * mound * ramp(Y, y - 0.38, y - 0.06)
        hollow = ellipse(
            side * uniform(0.17, 0.36), uniform(-0.07, 0.02), uniform(0.07, 0.16), uniform(0.04, 0.08), 0.8
        )
        armpit = ellipse(side * (outlines.half_width + uniform(0.04, 0.1)), uniform(0.2, 0.5), 0.05, 0.2, 0.8)
        tissue -= (uniform(0, 0.2) * hollow + uniform(0, 0.15) * armpit) * (1 - blur(outlines.cage, 0.01))
    tissue += (1 - outlines.air) * (uniform(0, 0.016) * clouds(rng, 45) + uniform(0, 0.01) * clouds(rng, 110))
    for _ in range(rng.poisson(0.6)):
        fold = clouds(rng, 3)
        tissue += uniform(-0.06, 0.06) * ramp(fold, 0, 0.03) * ramp(fold, 0.7, 0)
    return tissue
