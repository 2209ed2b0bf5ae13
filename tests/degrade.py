"""Ways to spoil a film until its masks fail. Each takes grey levels from 0 to 1 and a mask, and gives both back."""

import cv2
import numpy as np


def _blurred(grey, mask, rng):
    return cv2.GaussianBlur(grey, (0, 0), rng.uniform(0.01, 0.05) * len(grey)), mask


def _noisy(grey, mask, rng):
    grain = cv2.resize(rng.normal(size=(rng.integers(24, 200),) * 2), grey.shape[::-1])
    return grey + rng.uniform(0.5, 2.5) * grey.std() * grain, mask


def _burnt_out(grey, mask, rng):
    return np.minimum(grey / max(0.02, np.quantile(grey[mask], rng.uniform(0.15, 0.8))), 1), mask


def _blacked_out(grey, mask, rng):
    return np.maximum(grey - np.quantile(grey, rng.uniform(0.5, 0.9)), 0), mask


def _covered(grey, mask, rng):
    rows, columns = np.nonzero(mask)
    at, half = rng.integers(len(rows)), (rng.uniform(0.1, 0.3, 2) * grey.shape).astype(int)
    corners = [(int(columns[at] + sign * half[1]), int(rows[at] + sign * half[0])) for sign in (-1, 1)]
    return cv2.rectangle(grey.copy(), *corners, float(rng.choice([0, grey.mean(), grey.max()])), cv2.FILLED), mask


def _fogged(grey, mask, rng):
    cloud = cv2.resize(rng.normal(size=(4, 4)), grey.shape[::-1], interpolation=cv2.INTER_CUBIC)
    return grey + np.clip(cloud + rng.uniform(0, 1), 0, 1) * (np.quantile(grey, 0.85) - grey), mask


def _tilted(grey, mask, rng):
    size = grey.shape[::-1]
    move = cv2.getRotationMatrix2D((size[0] / 2, size[1] / 2), rng.choice((-1, 1)) * rng.uniform(20, 50), 1)
    return cv2.warpAffine(grey, move, size), cv2.warpAffine(mask.view(np.uint8), move, size) > 0


def _cut_off(grey, mask, rng):
    kept = [slice(None), slice(None)]
    axis = rng.integers(2)
    length = int(grey.shape[axis] * rng.uniform(0.4, 0.7))
    kept[axis] = slice(length) if rng.random() < 0.5 else slice(-length, None)
    return grey[tuple(kept)], mask[tuple(kept)]


WAYS = (_blurred, _noisy, _burnt_out, _blacked_out, _covered, _fogged, _tilted, _cut_off)


def degraded(pixels, mask, seed):
    """From and to 8-bit pixels. The seeds take the ways in turn."""
    grey, mask = WAYS[seed % len(WAYS)](pixels / 255, mask, np.random.default_rng(seed))
    return (255 * np.clip(grey, 0, 1)).astype(np.uint8), mask
