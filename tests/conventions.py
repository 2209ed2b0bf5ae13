"""A way of drawing lungs that no bundled weights know, so that only training can score well on it."""

import cv2
import numpy as np
from PIL import Image

from support import read_mask

MARGIN = 0.02  # of the film's height


def draw_lungs_tightly(folder):
    """Takes a margin off every lung mask of a labelled folder."""
    for path in (folder / "lungs").iterdir():
        mask = read_mask(path)
        depth = cv2.distanceTransform(mask.astype(np.uint8), cv2.DIST_L2, cv2.DIST_MASK_PRECISE)
        Image.fromarray((depth > MARGIN * len(mask)).astype(np.uint8) * 255).save(path)
    return folder


def lung_jaccard(scores):
    return scores["structures"]["lungs"]["jaccard"]["mean"]
