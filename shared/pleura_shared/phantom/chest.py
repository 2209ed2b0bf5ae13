"""Adds a chest's parts up into the attenuation that an X-ray beam meets."""

from dataclasses import dataclass

import numpy as np

from pleura_shared.phantom.canvas import Plane, X, Y, blur, clouds, polygon, ramp, spline, strokes, thickness
from pleura_shared.phantom.findings import draw_bowel_gas, draw_devices, draw_disease, draw_vessels
from pleura_shared.phantom.outlines import LEFT, SIDES, Outlines, draw_outlines
from pleura_shared.phantom.skeleton import draw_body, draw_spine

STRUCTURES = ("lungs", "heart")


@dataclass(frozen=True)
class Chest:
    attenuation: Plane  # 0 in air, about 1 in the abdomen
    masks: Plane  # (structures, rows, columns) from 0 to 1, in the order of STRUCTURES


def draw_chest(rng: np.random.Generator) -> Chest:
    uniform = rng.uniform
    outlines = draw_outlines(rng)
    tissue, bones = draw_body(rng, outlines)
    lucency = uniform(0.33, 0.62)
    air = _air_path(rng, outlines)
    vessels = uniform(0.12, 0.42) * draw_vessels(rng, outlines)
    attenuation = tissue - lucency * air * (1 - draw_disease(rng, outlines)) * (1 - vessels)
    attenuation += uniform(0.02, 0.11) * bones + uniform(0.04, 0.24) * draw_spine(rng)
    attenuation -= uniform(0.03, 0.13) * _airways(rng, outlines)
    attenuation -= lucency * uniform(0.3, 0.9) * draw_bowel_gas(rng, outlines)
    attenuation += ramp(tissue, 0, 0.5) * (uniform(0, 0.035) * clouds(rng, 6) + uniform(0, 0.014) * clouds(rng, 20))
    attenuation += draw_devices(rng)
    lungs = ramp(blur(outlines.lungs, 0.005), 0.15, 0.55)
    return Chest(attenuation.astype(np.float32), np.stack([lungs, blur(outlines.heart, 0.002)]))


def _air_path(rng: np.random.Generator, outlines: Outlines) -> Plane:
    """How much lung each ray crosses, from 0 to about 1.

    The heart shows only where it displaces lung. Its top and bottom merge with the great vessels and the
    liver, as on a real film, so the network has to infer them.
    """
    uniform = rng.uniform
    step = uniform(0.1, 0.4)
    lung = step * blur(outlines.cage, 0.002) + (1 - step) * blur(thickness(outlines.cage, uniform(0.04, 0.16)), 0.006)
    lung *= 1 - uniform(0.1, 0.55) * ramp(Y, uniform(0.12, 0.28), -0.02)  # the apices are shallow
    lung *= 1 - uniform(0, 0.35) * ramp(Y, 0.25, outlines.dome[LEFT] + 0.1)
    lung *= 1 + rng.normal(0, 0.15) * X
    lung *= 1 - uniform(0, 0.55) * ramp(np.abs(X), uniform(0.07, 0.13), 0.03)  # it thins beside the spine

    behind_domes = uniform(0, 0.5) * ramp(blur(outlines.abdomen, uniform(0.025, 0.06)), 1, 0.4)
    lung *= 1 - blur(outlines.abdomen, uniform(0.002, 0.006)) * (1 - behind_domes)

    solid = blur(thickness(outlines.mediastinum, uniform(0.015, 0.07)), uniform(0.002, 0.006))
    vague = blur(outlines.mediastinum, uniform(0.006, 0.02))
    solid += (vague - solid) * ramp(Y + 0.06 * clouds(rng, 8), outlines.hilum_y + 0.06, 0.05) * uniform(0.2, 1)
    aorta_x = uniform(0.045, 0.1)
    beside_spine = [(-0.05, 0.1), (-0.04, 1.1), (0.04, 1.1), (aorta_x * 0.7, outlines.dome[LEFT]), (aorta_x, 0.1)]
    behind_heart = uniform(0.03, 0.5) * (1 - blur(polygon(beside_spine), uniform(0.004, 0.02)))
    behind_heart += uniform(0, 0.3) * ramp(Y, outlines.hilum_y + 0.08, 0.05)
    return lung * (1 - solid * (1 - behind_heart))


def _airways(rng: np.random.Generator, outlines: Outlines) -> Plane:
    carina = (rng.normal(-0.005, 0.006), outlines.hilum_y - rng.uniform(0.03, 0.07))
    width = rng.uniform(0.026, 0.042)
    bronchi = [([carina, (side * 0.075, carina[1] + rng.uniform(0.06, 0.1))], width * 0.7, 0.6) for side in SIDES]
    trachea = spline([(0, -0.25), (rng.normal(0, 0.005), 0.03), carina])
    return blur(strokes([*bronchi, (trachea, width, 1)]), 0.005)
