"""How well two masks agree. For Dice and the distance, neither may be empty."""

import numpy as np
from scipy import ndimage
from scipy.spatial import KDTree

from pleura_node.imaging.film import Mask


def jaccard(found: Mask, truth: Mask) -> float:
    return int((found & truth).sum()) / max(1, int((found | truth).sum()))


def dice(found: Mask, truth: Mask) -> float:
    return 2 * np.count_nonzero(found & truth) / (np.count_nonzero(found) + np.count_nonzero(truth))


def hd95(found: Mask, truth: Mask) -> float:
    """The 95th percentile of the distances from one edge to the other, in the worse direction, in pixels."""
    first, second = (np.argwhere(mask & ~ndimage.binary_erosion(mask)) for mask in (found, truth))
    return max(float(np.percentile(KDTree(b).query(a)[0], 95)) for a, b in ((first, second), (second, first)))
