"""What lies in and over the lungs: vessels, disease, bowel gas and devices."""

import numpy as np

from pleura_shared.phantom.canvas import Plane, Points, X, Y, blank, blur, clouds, ellipse, ramp, spline, strokes
from pleura_shared.phantom.outlines import LEFT, SIDES, Outlines


def draw_vessels(rng: np.random.Generator, outlines: Outlines) -> Plane:
    """Branching vessels that fan out from each hilum, thicker towards the bases."""
    trees = blank()
    for side in SIDES:
        hilum = np.array([side * rng.uniform(0.07, 0.11), outlines.hilum_y + rng.uniform(-0.02, 0.03) - side * 0.012])
        lines: list[tuple[Points, float, float]] = []
        tips = [
            (hilum + rng.normal(0, 0.012, 2), angle + rng.normal(0, 0.2), calibre * rng.uniform(0.7, 1.3))
            for angle, calibre in ((-1.2, 0.011), (-0.6, 0.01), (0.1, 0.01), (0.8, 0.014), (1.15, 0.022), (1.4, 0.015))
        ]
        while tips:
            start, angle, calibre = tips.pop()
            end = start + rng.uniform(0.03, 0.065) * np.array([side * np.cos(angle), np.sin(angle)])
            lines.append((np.array([start, end]), calibre, min(1, 0.15 + 45 * calibre)))
            if calibre > 0.0042:
                tips.append((end, angle + rng.normal(0, 0.2), calibre * 0.76))
                tips.append((end, angle + rng.normal(0, 0.65), calibre * rng.uniform(0.35, 0.65)))
        trees += blur(strokes(sorted(lines, key=lambda line: line[1])), rng.uniform(0.002, 0.005))
        trees += rng.uniform(0.2, 1.1) * ellipse(hilum[0], hilum[1] + 0.04, rng.uniform(0.06, 0.12), 0.17, 1)
    return trees + rng.uniform(0.03, 0.13) * clouds(rng, 130) + rng.uniform(0.03, 0.12) * clouds(rng, 55)


def draw_disease(rng: np.random.Generator, outlines: Outlines) -> Plane:
    """The share of the lung's air that disease has replaced. It is negative in cavities and bullae."""
    uniform = rng.uniform
    filled = blank()
    if rng.random() < 0.38:
        return filled
    for _ in range(rng.integers(1, 5)):  # consolidation and scars
        x, y = rng.choice(SIDES) * uniform(0.08, outlines.half_width), uniform(0, outlines.dome[LEFT])
        patch = ellipse(x, y, uniform(0.04, 0.2), uniform(0.04, 0.24), uniform(0.4, 1))
        mottle = 1 + uniform(0, 0.35) * clouds(rng, rng.integers(15, 40)) + uniform(0, 0.35) * clouds(rng, 90)
        filled += uniform(0.15, 0.75) * patch * mottle * (1 - filled)
    if rng.random() < 0.35:  # oedema or pneumonia in both lungs, or fluid layered behind them
        spread = ramp(clouds(rng, 7) + uniform(0, 5) * (Y - 0.25), -2, 1.5)
        mottle = 1 + uniform(0, 0.3) * clouds(rng, 45) + uniform(0, 0.3) * clouds(rng, 110)
        filled += uniform(0.3, 0.95) * spread * mottle * (1 - filled)
    if rng.random() < 0.14:  # a lobe is airless, or a whole lung
        lower = rng.choice((-1, 1))
        edge = lower * (Y - uniform(0.1, 0.5) + rng.normal(0, 0.4) * X) + 0.03 * clouds(rng, 9)
        lobe = ramp(edge, -uniform(0.01, 0.2), 0.01) if rng.random() < 0.8 else 1
        density = uniform(0.5, 0.8 if lower > 0 else 1)  # a dome that is wholly hidden is labelled as an effusion is
        filled += density * lobe * ramp(rng.choice(SIDES) * X, -0.01, 0.01) * (1 - filled)
    for _ in range(rng.poisson(0.8)):  # nodules and cavities
        radius = uniform(0.008, 0.05)
        filled += uniform(-0.3, 0.5) * ellipse(uniform(-0.3, 0.3), uniform(0.05, 0.5), radius, radius, 0.4)
    if rng.random() < 0.3:  # collapsed plates and thickened fissures
        start = np.array([uniform(-0.35, 0.2), uniform(0.1, outlines.dome[LEFT])])
        plate = [start, start + np.array([uniform(0.08, 0.22), rng.normal(0, 0.04)])]
        filled += blur(strokes([(np.array(plate), uniform(0.004, 0.02), uniform(0.2, 0.6))]), 0.004)
    return np.minimum(filled, 0.92)


def draw_bowel_gas(rng: np.random.Generator, outlines: Outlines) -> Plane:
    uniform = rng.uniform
    dome = outlines.dome[LEFT]
    gas = blank()
    if rng.random() < 0.65:  # the stomach bubble, level below when the patient stands
        level = dome + uniform(0.05, 0.17)
        bubble = ellipse(uniform(0.13, 0.24), level - 0.01, uniform(0.04, 0.12), uniform(0.04, 0.13), uniform(0.1, 0.6))
        gas += uniform(0.3, 1) * bubble * ramp(Y, level + uniform(0.005, 0.08), level)
    loops = ramp(clouds(rng, 26) + 0.4 * clouds(rng, 70), uniform(-0.3, 0.8), 1.6)
    region = ellipse(uniform(0, 0.28), dome + uniform(0.13, 0.35), uniform(0.1, 0.35), uniform(0.08, 0.2), 0.6)
    gas += uniform(0, 0.9) * loops * region
    if rng.random() < 0.4:  # the colon's left bend, right under the dome and as dark as lung
        bend = ellipse(uniform(0.2, 0.34), dome + uniform(0.08, 0.2), uniform(0.06, 0.13), uniform(0.1, 0.2), 0.35)
        haustra = ramp(clouds(rng, rng.integers(20, 45)) + 0.3 * clouds(rng, 90), -1.4, 0.6)
        gas += uniform(0.5, 1.3) * bend * (0.3 + 0.7 * haustra)
    return np.minimum(gas, 1.3) * ramp(blur(outlines.abdomen * outlines.cage, uniform(0.005, 0.012)), 0.85, 1)


def draw_devices(rng: np.random.Generator) -> Plane:
    """Leads, tubes, pacemakers and sternal wires."""
    uniform = rng.uniform
    metal = blank()
    if rng.random() < 0.65:
        return metal
    for _ in range(rng.integers(1, 6)):
        lead = spline(uniform((-0.6, -0.3), (0.6, 0.9), (rng.integers(3, 6), 2)), samples=80)
        metal += strokes([(lead, uniform(0.003, 0.011), uniform(0.04, 0.25))])
        metal += uniform(0, 0.4) * ellipse(lead[-1, 0], lead[-1, 1], 0.014, 0.014, 0.3)
    for _ in range(rng.poisson(0.8)):  # electrodes
        metal += uniform(0.1, 0.5) * ellipse(uniform(-0.45, 0.45), uniform(-0.05, 0.7), 0.022, 0.026, 0.2)
    if rng.random() < 0.3:  # a tube down the trachea or the oesophagus
        tube = spline([(rng.normal(0, 0.015), y) for y in np.linspace(-0.3, uniform(0.1, 0.8), 4)])
        metal += strokes([(tube, uniform(0.003, 0.009), uniform(0.04, 0.2))])
    if rng.random() < 0.25:
        box = ellipse(rng.choice(SIDES) * uniform(0.18, 0.35), uniform(0.12, 0.35), uniform(0.03, 0.07), 0.05)
        metal += uniform(0.2, 0.7) * box * (1 + 0.2 * clouds(rng, 60))
    if rng.random() < 0.2:
        wires = [(rng.normal((0, y), (0.014, 0.007), (4, 2)), 0.003, 0.3) for y in np.arange(0.12, 0.5, 0.06)]
        metal += strokes(wires)
    return metal
