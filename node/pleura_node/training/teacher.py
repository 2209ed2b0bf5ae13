"""A model's steadiest answer, for a student to learn from where there is no label."""

from collections.abc import Callable, Sequence

import cv2
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pleura_node.imaging.film import Grey
from pleura_shared.device import best_device
from pleura_shared.model.file import Model
from pleura_shared.model.segmentation import SegmentationModule

ZOOMS = (1.0, 0.9, 1.1)
SHARPENING = 2.0  # of the teacher's logits, or the student would learn to be as unsure as it is


def zoomed_logits(logits_of: Callable[[Grey], Grey], image: Grey) -> Grey:
    """(zooms, structures, side, side), all on the film's own square. `logits_of` takes (zooms, side, side) films.

    The logits may have any side.
    """
    views = np.stack([cv2.warpAffine(image, _zoom(image, zoom), image.shape) for zoom in ZOOMS])
    logits = logits_of(views.astype(np.float32, copy=False))
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    for planes, zoom in zip(logits[1:], ZOOMS[1:], strict=True):
        for plane in planes:
            back = _zoom(plane, zoom)
            plane[:] = cv2.warpAffine(plane, back, plane.shape, flags=flags, borderMode=cv2.BORDER_REPLICATE)
    return logits


@torch.no_grad()
def teacher_logits(network: Callable[[Tensor], Tensor], image: Tensor, device: torch.device) -> Tensor:
    """(structures, side, side) on the CPU, for one (1, side, side) film: the sharpened mean over the zooms."""

    def logits_of(views: Grey) -> Grey:
        return network(torch.from_numpy(views)[:, None].to(device)).cpu().numpy()

    return torch.from_numpy(SHARPENING * zoomed_logits(logits_of, image[0].numpy()).mean(0))


class Teacher:
    """A run's starting model. It is public and never changes, so its answer for a film depends on no other film."""

    def __init__(self, model: Model) -> None:
        self.structures, self.device = model.card.structures, best_device()
        self.one_look = SegmentationModule(model, self.structures).to(self.device).coarse_logits

    @torch.no_grad()
    def sharpened(self, films: Tensor, names: Sequence[str]) -> Tensor:
        """(films, names, side, side) logits on the CPU, at the network's own size."""
        return SHARPENING * self.one_look(films.to(self.device), names).cpu()


def _zoom(plane: Grey, zoom: float) -> NDArray:
    return cv2.getRotationMatrix2D(((len(plane) - 1) / 2,) * 2, 0, zoom)
