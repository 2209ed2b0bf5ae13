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


def draw_body(rng: np.random.Generator, outlines: Outlines) -> tuple[Plane, Plane, Plane]:
    """The thickness of soft tissue, about 1 in the trunk, and of bone, about 1 in a rib; and the clavicles' mask."""
    uniform = rng.uniform
    fat, neck, shoulder = uniform(0.035, 0.16), uniform(0.09, 0.15), uniform(-0.07, 0.04)
    reach, hang = uniform(0.1, 0.4), -0.3 if rng.random() < 0.15 else uniform(0.3, 0.9)
    collar_y, collar_rise = uniform(0.04, 0.14), uniform(0.02, 0.13)
    roundness, joint_out = uniform(0.08, 0.25), uniform(0.05, 0.1)
    if outlines.child:
        fat, neck, roundness = uniform(0.025, 0.09), uniform(0.12, 0.22), uniform(0.1, 0.4)
    if outlines.child and rng.random() < 0.7:  # held with the arms up beside the head, so without shoulders
        shoulder, joint_out = uniform(-0.24, -0.03), uniform(-0.1, 0.04)
        reach, hang = uniform(0, 0.3), uniform(-0.5, -0.2)
    if outlines.child or rng.random() < 0.15:  # lying down lifts the clavicles over the apices
        collar_y = uniform(-0.02, 0.08)
    hollow = uniform(0.1, 0.65)
    trunk, arms, clavicles, bones = blank(), blank(), blank(), _ribs(rng, outlines, hollow)
    for side in SIDES:
        half = outlines.half_width + side * outlines.mediastinum.shift / 0.6
        skin = [
            (neck * 1.2, -0.4),
            (neck, shoulder - 0.13),
            (neck + 0.07, shoulder - 0.045),
            (half + joint_out - 0.075, shoulder + 0.01),
        ]
        skin += [
            (half + fat + joint_out - 0.025, shoulder + 0.12),
            (half + fat, 0.38),
            (half + fat * uniform(0.5, 1), 0.7),
        ]
        skin += [(half + fat * uniform(0, 1.3), 1.1)]
        trunk = np.maximum(trunk, polygon(on_side(side, [*spline(skin), (-0.02, 1.1), (-0.02, -0.4)])))
        joint = (half + joint_out + rng.normal(0, 0.01), shoulder + 0.13)
        arm = on_side(side, [joint, (joint[0] + reach, hang + rng.normal(0, 0.05))])
        arms += strokes([(arm, uniform(0.14, 0.21), 1)])
        bones += 1.5 * tubes([(arm, 0.05)], hollow) + ellipse(side * joint[0], joint[1], 0.055, 0.055)
        y = collar_y + rng.normal(0, 0.006)
        collar = [
            (0.045 + side * outlines.mediastinum.shift, y),
            (0.3 * joint[0], y - collar_rise * uniform(0.2, 0.45)),
        ]
        collar += [(0.7 * joint[0] - 0.04, y - collar_rise * uniform(0.75, 0.95)), (joint[0] - 0.025, y - collar_rise)]
        line, width = on_side(side, spline(collar)), uniform(0.022, 0.036)
        bones += uniform(1.0, 2.6) * tubes([(line, width)], hollow)
        clavicles = np.maximum(clavicles, strokes([(line, width, 1)]))
        edge = half * uniform(0.58, 1.0)
        blade = [(edge, 0.06), (half + 0.05, 0.09), (half + 0.02, 0.24), (edge + 0.07, 0.42), (edge + 0.01, 0.26)]
        bones += uniform(0.2, 1.0) * polygon(on_side(side, spline(blade, closed=True)))
    tissue = thickness(trunk, roundness) * (0.5 + 0.5 * ramp(Y, max(shoulder, -0.07) - 0.12, uniform(0.1, 0.3)))
    tissue = np.maximum(tissue, thickness(arms, 0.09) * uniform(0.4, 0.75))
    if rng.random() < (0.5 if outlines.child else 0.08):  # the chin
        head = ellipse(rng.normal(0, 0.04), uniform(-0.36, -0.2), uniform(0.17, 0.3), 0.24, uniform(0.05, 0.3))
        tissue += uniform(0.1, 0.4) * head
        bones += uniform(0, 12) * head * (1 - head)
    tissue = blur(tissue, 0.005) * (1 + uniform(-0.05, 0.3) * ramp(Y, 0.3, 0.8))
    tissue += _overlying_tissue(rng, outlines) * ramp(tissue, 0, 0.4)
    return tissue, blur(bones, uniform(0.002, 0.004)) * ramp(tissue, 0, 0.2), clavicles


def draw_spine(rng: np.random.Generator, offset: Plane) -> Plane:
    """Vertebrae with their discs, pedicles and spinous processes. `offset` is 1 at their edges."""
    level = np.cos(rng.uniform(100, 145) * (Y - 0.2 * Y * Y) + rng.uniform(0, 7))
    discs = rng.uniform(0.05, 0.4) * ramp(level, 0.4, 1)
    detail = (ramp(offset, 0.25, 0.05) + ramp(np.abs(offset - 0.7), 0.25, 0.05)) * ramp(level, 0.3, -0.6)
    processes = rng.uniform(0, 0.5) * ramp(offset, 2.1, 1.0) * (0.6 - 0.4 * level)
    return np.maximum(ramp(offset, 1.15, 0.85) * (1 - discs + rng.uniform(0, 0.3) * detail), processes)


def tubes(lines: list[tuple[Points, float]], hollow: float) -> Plane:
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
    if outlines.child or rng.random() < 0.15:  # level ribs, as when lying down
        slope = uniform(-0.005, 0.07)
    fall = 1.0
    if outlines.child:  # the first ribs stand clear above the apices
        fall, first = uniform(0.4, 1), uniform(-0.075, -0.01)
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
                end = (x * uniform(0.35, 0.6), turn + fall * uniform(0.13, 0.17) * (0.65 + 0.08 * rib))
                ahead = [(x, turn), (x + 0.02, turn + 0.06), (x * 0.85, end[1] - 0.03), end]
                front.append((on_side(side, _arc(ahead)), width * 1.1))
    fading = 0.25 + 0.75 * ramp(np.abs(X), 0.08, outlines.half_width)
    ribs = tubes(back, hollow) * (1 - uniform(0.2, 0.8) * blur(outlines.abdomen, 0.03))
    ribs += uniform(0.3, 0.9) * fading * tubes(front, hollow / 2)
    return ribs + uniform(0.2, 1.8) * blur(strokes(edges), 0.004) * (1 + 0.25 * clouds(rng, 24))


def _overlying_tissue(rng: np.random.Generator, outlines: Outlines) -> Plane:
    """Breasts or pectoral muscles, hollows and skin folds: edges and shadows that are not the lung's."""
    uniform = rng.uniform
    tissue = blank()
    breasts = not outlines.child and rng.random() < 0.5
    lower = outlines.dome[-1] + uniform(-0.1, 0.16) if breasts else uniform(0.3, 0.45)
    density, edge = (uniform(0.05, 0.28), uniform(0.04, 0.3)) if breasts else (uniform(0, 0.12), uniform(0.3, 0.8))
    for side in SIDES:
        y = lower + rng.normal(0, 0.012)
        mound = ellipse(side * outlines.half_width * uniform(0.68, 0.85), y - 0.2, uniform(0.16, 0.23), 0.2, edge)
        tissue += density * uniform(0.8, 1.2) * mound * ramp(Y, y - 0.38, y - 0.06)
        hollow = ellipse(
            side * uniform(0.17, 0.36), uniform(-0.07, 0.02), uniform(0.07, 0.16), uniform(0.04, 0.08), 0.8
        )
        if outlines.child:  # a thin neck is nearly as dark as lung
            hollow += uniform(0, 1.3) * ellipse(side * uniform(0.09, 0.15), -0.04, uniform(0.06, 0.12), 0.09, 0.7)
        armpit = ellipse(side * (outlines.half_width + uniform(0.04, 0.1)), uniform(0.2, 0.5), 0.05, 0.2, 0.8)
        tissue -= (uniform(0, 0.2) * hollow + uniform(0, 0.15) * armpit) * (1 - blur(outlines.cage, 0.01))
    tissue += (1 - outlines.air) * (uniform(0, 0.016) * clouds(rng, 45) + uniform(0, 0.01) * clouds(rng, 110))
    for _ in range(rng.poisson(0.6)):
        fold = clouds(rng, 3)
        tissue += uniform(-0.06, 0.06) * ramp(fold, 0, 0.03) * ramp(fold, 0.7, 0)
    return tissue
