"""Pictures of the chest alone, for a classifier."""

import cv2
import numpy as np
from numpy.typing import NDArray

from pleura_node.imaging.film import Grey, Mask

_MARGIN = 0.05  # of the lungs' width and height, on each side


def chest_crops(grey: Grey, lungs: Mask) -> tuple[NDArray[np.uint8], NDArray[np.uint8]]:
    """The lungs' box at the film's own resolution; and the same, black outside the lungs."""
    left, top, width, height = cv2.boundingRect(lungs.view(np.uint8)) if lungs.any() else (0, 0, *lungs.shape[::-1])
    across, down = round(_MARGIN * width), round(_MARGIN * height)
    box = np.s_[max(0, top - down) : top + height + down, max(0, left - across) : left + width + across]
    crop = np.round(grey[box] * 255).astype(np.uint8)
    return crop, crop * lungs[box]
