"""Adds a chest's parts up into the attenuation that an X-ray beam meets."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from pleura_shared.phantom.canvas import Plane, X, Y, blur, clouds, polygon, ramp, spline, strokes, thickness
from pleura_shared.phantom.findings import draw_bowel_gas, draw_devices, draw_disease, draw_vessels
from pleura_shared.phantom.outlines import LEFT, RIGHT, Outlines, draw_outlines
from pleura_shared.phantom.skeleton import draw_body, draw_spine

STRUCTURES = ("lungs", "heart", "whole_lungs", "mediastinum", "airways", "clavicles", "spine")  # that have a mask


@dataclass(frozen=True)
class Body:
    """On the canvas."""

    attenuation: Plane  # 0 in air, about 1 in the abdomen
    masks: NDArray[np.uint8]  # (structures, rows, columns) from 0 to 255, in the order of STRUCTURES


def draw_chest(rng: np.random.Generator) -> Body:
    uniform = rng.uniform
    outlines = draw_outlines(rng)
    tissue, bones, clavicles = draw_body(rng, outlines)
    lucency = uniform(0.25, 0.55) if outlines.child else uniform(0.33, 0.62)
    air = _air_path(rng, outlines)
    vessels = uniform(0.12, 0.42) * draw_vessels(rng, outlines)
    airways, airway_depth = _airways(rng, outlines)
    attenuation = tissue - lucency * air * (1 - draw_disease(rng, outlines)) * (1 - vessels)
    attenuation += uniform(0.02, 0.17 if outlines.child else 0.11) * bones
    attenuation += uniform(0.04, 0.24) * draw_spine(rng, outlines.from_spine)
    attenuation -= uniform(0.03, 0.14) * airway_depth
    attenuation -= lucency * uniform(0.3, 0.9) * draw_bowel_gas(rng, outlines)
    attenuation += ramp(tissue, 0, 0.5) * (uniform(0, 0.035) * clouds(rng, 6) + uniform(0, 0.014) * clouds(rng, 20))
    attenuation += draw_devices(rng)
    masks = {
        "lungs": ramp(blur(outlines.lungs, 0.005), 0.25, 0.65),
        "heart": blur(outlines.mediastinum.heart, 0.002),
        "whole_lungs": ramp(blur(outlines.whole_lungs, 0.007), 0.2, 0.55),
        "mediastinum": outlines.mediastinum.cardiac,
        "airways": airways,
        "clavicles": clavicles,
        "spine": ramp(outlines.from_spine, 1.1, 0.9),
    }
    planes = np.stack([(255 * masks[name] + 0.5).astype(np.uint8) for name in STRUCTURES])
    return Body(attenuation.astype(np.float32), planes)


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

    solid = blur(thickness(outlines.mediastinum.shadow, uniform(0.015, 0.07)), uniform(0.002, 0.006))
    vague = blur(outlines.mediastinum.shadow, uniform(0.006, 0.02))
    solid += (vague - solid) * ramp(Y + 0.06 * clouds(rng, 8), outlines.hilum_y + 0.06, 0.05) * uniform(0.2, 1)
    aorta_x = uniform(0.045, 0.06 if outlines.child else 0.1)
    beside_spine = [(-0.05, 0.1), (-0.04, 1.1), (0.04, 1.1), (aorta_x * 0.7, outlines.dome[LEFT]), (aorta_x, 0.1)]
    behind_heart = uniform(0.03, 0.55) * (1 - blur(polygon(beside_spine), uniform(0.004, 0.02)))
    behind_heart += uniform(0, 0.3) * ramp(Y, outlines.hilum_y + 0.08, 0.05)
    return lung * (1 - solid * (1 - behind_heart))


def _airways(rng: np.random.Generator, outlines: Outlines) -> tuple[Plane, Plane]:
    """The mask of the trachea and main bronchi, and how much air a ray crosses in them."""
    uniform, shift = rng.uniform, outlines.mediastinum.shift
    carina = np.array([rng.normal(-0.006, 0.007) + shift / 2, outlines.hilum_y - uniform(0.03, 0.075)])
    width = uniform(0.02, 0.032) if outlines.child else uniform(0.03, 0.045)
    bronchi = []
    for side, reach, calibre in ((RIGHT, uniform(0.052, 0.075), 0.8), (LEFT, uniform(0.075, 0.105), 0.65)):
        end = np.array([side * reach, uniform(0.05, 0.088)])
        bronchi.append((spline(carina + end * np.array([(0, 0), (0.42, 0.55), (1, 1)])), width * calibre))
    beside_arch = (carina[0] - uniform(0, 0.01), carina[1] - 0.07)
    trachea = spline([(rng.normal(shift, 0.006), -0.25), (rng.normal(shift, 0.005), 0), beside_arch, tuple(carina)])
    mask = strokes([*((line, calibre, 1) for line, calibre in bronchi), (trachea, width, 1)])
    depth = strokes([*((line, calibre, uniform(0.4, 0.8)) for line, calibre in bronchi), (trachea, width * 0.9, 1)])
    return mask, blur(depth, uniform(0.003, 0.006)) * (1 + 0.2 * clouds(rng, 14))
