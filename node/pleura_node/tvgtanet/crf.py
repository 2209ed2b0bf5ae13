"""A dense conditional random field (Krähenbühl and Koltun, NeurIPS 2011), which draws a mask's edge to the image's."""

import torch
from torch import Tensor
from torchvision.transforms.functional import gaussian_blur

from pleura_shared.model.networks import resize

_SIDE = 200  # the field's own grid
_REACH, _COLOUR = 35 / 400, 13 / 255  # the bilateral kernel's widths, as shares of the side and of the grey scale
_NEAR_WEIGHT, _ALIKE_WEIGHT, _STEPS = 2.0, 1.0, 5
_STRIDE = 5  # the kernel is far wider than this, so every fifth pixel can speak for its neighbours


def refine(logits: Tensor, image: Tensor) -> Tensor:
    """Mean-field steps on (structures, side, side) logits, given a (channels, side, side) image from 0 to 1."""
    axis = torch.linspace(0, 1, _SIDE, device=logits.device) / _REACH
    colours = resize(image[None], _SIDE)[0].expand(3, -1, -1) / _COLOUR
    features = torch.cat([torch.stack(torch.meshgrid(axis, axis, indexing="ij")), colours])
    sample = (..., slice(_STRIDE // 2, None, _STRIDE), slice(_STRIDE // 2, None, _STRIDE))
    alike = torch.cdist(features.flatten(1).T, features[sample].flatten(1).T).square_().mul_(-0.5).softmax(1)

    unary = resize(logits[None], _SIDE)[0]
    pull = torch.zeros_like(unary)
    for _ in range(_STEPS):
        belief = ((unary + pull) / 2).tanh()  # the foreground's probability less the background's
        far = (belief[sample].flatten(1) @ alike.T).view_as(belief)
        pull = _NEAR_WEIGHT * gaussian_blur(belief, [3, 3], [0.5, 0.5]) + _ALIKE_WEIGHT * far
    return logits + resize(pull[None], logits.shape[-1])[0]
