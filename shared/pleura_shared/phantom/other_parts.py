"""Radiographs that are not a frontal chest. They are rough, for they teach only what to refuse."""

from itertools import pairwise

import numpy as np

from pleura_shared.phantom.canvas import (
    SIDE,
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
from pleura_shared.phantom.chest import Body
from pleura_shared.phantom.findings import draw_devices
from pleura_shared.phantom.outlines import SIDES
from pleura_shared.phantom.skeleton import draw_spine, tubes


def draw_other_part(rng: np.random.Generator) -> Body:
    """It has no masks."""
    parts = (_lateral_chest, _lateral_chest, _lateral_chest, _limbs, _limbs, _abdomen, _abdomen, _skull)
    attenuation = parts[rng.integers(len(parts))](rng)
    mottle = sum(rng.uniform(0, depth) * clouds(rng, cells) for cells, depth in ((6, 0.05), (20, 0.02), (70, 0.015)))
    attenuation += ramp(attenuation, 0, 0.4) * mottle + draw_devices(rng)
    return Body(attenuation.astype(np.float32), np.zeros((0, SIDE, SIDE), np.uint8))


def _lateral_chest(rng: np.random.Generator) -> Plane:
    """The patient faces the image's left."""
    uniform = rng.uniform
    depth, base, fat = uniform(0.2, 0.38), uniform(0.45, 0.72), uniform(0.03, 0.13)
    front = np.array([(-0.1 * depth, -0.02), (-0.6 * depth, 0.12), (-0.95 * depth, 0.35), (-depth, 0.7), (-depth, 1.1)])
    back = np.array([(0.2 * depth, -0.02), (0.7 * depth, 0.1), (depth, 0.38), (0.95 * depth, 0.7), (0.8 * depth, 1.1)])
    front, back = (spline(edge + rng.normal(0, 0.015, edge.shape)) for edge in (front, back))
    cage = polygon([*front, *back[::-1]])
    skin = [(-uniform(0.1, 0.3), -0.4), *(front - (fat, 0)), *(back + np.array([fat, 0]))[::-1], (0.12, -0.4)]
    arm = strokes([([(0.05, 0.05), (-0.7, uniform(-0.5, 0.2))], uniform(0.12, 0.25), 1)])
    breast = ellipse(-depth - fat, uniform(0.4, 0.65), uniform(0.01, 0.15), 0.14)
    tissue = thickness(np.maximum.reduce([polygon(skin), arm, breast]), uniform(0.08, 0.25))

    air = blur(thickness(cage, uniform(0.03, 0.15)), 0.005) * ramp(Y, uniform(-0.1, 0.05), uniform(0.1, 0.4))
    for lift in (0, uniform(0, 0.06)):  # the two domes
        dome = base - lift + uniform(0.8, 2.5) * (X + uniform(0, 0.5) * depth) ** 2
        air *= 1 - uniform(0.6, 1) * ramp(Y - dome, -0.005, 0.01)
    heart = ellipse(-depth * uniform(0.3, 0.5), base - 0.08, depth * uniform(0.5, 0.75), 0.22, uniform(0.1, 0.7))
    hilum = ellipse(uniform(-0.03, 0.06), base * 0.5, uniform(0.04, 0.1), uniform(0.08, 0.25), 0.9)
    air *= (1 - uniform(0.4, 0.9) * heart) * (1 - uniform(0.2, 0.7) * hilum)
    air *= 1 + uniform(0, 0.1) * clouds(rng, 50) + uniform(0, 0.15) * clouds(rng, 12)

    axis = np.interp(Y, back[:, 1], back[:, 0]) - uniform(0.08, 0.14)
    spine = draw_spine(rng, np.asarray(np.abs(X - axis) / uniform(0.035, 0.05), np.float32))
    slope = uniform(0.08, 0.3)
    ribs: list[tuple[Points, float]] = [
        (spline([(depth, y), (0.5 * depth, y + 0.15 * slope), (-depth, y + slope)]), 0.02)
        for y in np.arange(uniform(-0.05, 0), base, uniform(0.04, 0.08))
    ]
    bones = uniform(0.01, 0.08) * blur(tubes(ribs, 0.4), 0.003) * cage + uniform(0.04, 0.2) * spine
    return blur(tissue, 0.005) - uniform(0.3, 0.65) * air + bones


def _limbs(rng: np.random.Generator) -> Plane:
    """Jointed bones in flesh: an arm, a leg or two, or the rays of a hand."""
    uniform = rng.uniform
    count = rng.choice((1, 1, 2, 5))
    girth = uniform(0.15, 0.6) / count**0.9
    flesh, bones = blank(), blank()
    for across in (np.arange(count) - (count - 1) / 2) * girth * uniform(1, 1.6):
        heights = np.linspace(uniform(-0.4, 0.1), 1.1, rng.integers(3, 6))
        joints = np.stack([across * (1.3 - heights) + rng.normal(0, 0.1 / count, len(heights)), heights], 1)
        flesh = np.maximum(flesh, strokes([(joints, girth, 1)]))
        width = girth * uniform(0.15, 0.45)
        for start, end in pairwise(joints):
            bones += tubes([(np.array([start + 0.1 * (end - start), end - 0.1 * (end - start)]), width)], 0.5)
            bones += uniform(0.3, 1) * ellipse(end[0], end[1], width * uniform(0.6, 1.3), width * uniform(0.6, 1.3))
    return uniform(0.3, 0.9) * blur(thickness(flesh, girth / 2), 0.005) + uniform(0.1, 0.5) * blur(bones, 0.003)


def _abdomen(rng: np.random.Generator) -> Plane:
    """With more or less of the pelvis, and perhaps the bases of the lungs."""
    uniform = rng.uniform
    half, crest = uniform(0.3, 0.6), uniform(0.05, 0.9)
    trunk = thickness(np.asarray(np.abs(X + 0 * Y) < half, np.float32), uniform(0.1, 0.35))
    bones = draw_spine(rng, np.abs(X + 0 * Y) / uniform(0.04, 0.09)) * ramp(Y, crest + 0.3, crest + 0.15)
    for side in SIDES:
        bones += uniform(0.4, 0.9) * ellipse(side * 0.25, crest + 0.12, 0.16, 0.16, 0.3)
        bones += tubes([(on_side(side, [(0.22, crest + 0.35), (0.33, crest + 0.45), (0.28, 1.4)]), 0.08)], 0.4)
        trunk -= uniform(0, 0.5) * ellipse(side * 0.22, uniform(-0.4, -0.15), 0.18, 0.2)
    bones += ellipse(0, crest + 0.33, 0.22, 0.19, 0.2) - 1.4 * ellipse(0, crest + 0.3, 0.16, 0.13)
    gas = ramp(clouds(rng, rng.integers(8, 26)) + 0.3 * clouds(rng, 60), uniform(0, 1), 1.6) * ramp(trunk, 0.7, 1)
    return trunk + uniform(0.08, 0.3) * blur(bones, 0.003) - uniform(0.05, 0.4) * gas


def _skull(rng: np.random.Generator) -> Plane:
    """From the front, its orbits and sinuses lie to both sides of a midline, as lungs do."""
    uniform = rng.uniform
    half, middle = uniform(0.25, 0.48), uniform(0.1, 0.35)
    vault = ellipse(0, middle, half, 0.38, 0.03)
    face = ellipse(uniform(-0.1, 0.1), middle + 0.35, half * 0.7, 0.28, 0.1)
    neck = ramp(np.abs(X + 0 * Y), half * 0.65, half * 0.4) * ramp(Y, middle, middle + 0.3)
    head = np.maximum.reduce([thickness(vault, 0.15), face, 0.7 * neck])
    head += uniform(0, 0.4) * (vault - ellipse(0, middle, half - 0.03, 0.35, 0.05))
    head += 0.2 * neck * draw_spine(rng, np.abs(X + 0 * Y) / 0.06) + uniform(0.02, 0.12) * face * clouds(rng, 30)
    for y in (middle + 0.15, middle + 0.32):
        size, depth = uniform(0.05, 0.11), uniform(0, 0.4)
        head -= depth * sum(ellipse(side * half * 0.42, y, size, size, 0.3) for side in SIDES)
    return np.asarray(head, np.float32)
