"""Masks from words: Grad-CAM on frozen CLIP, refined by its own attention."""

import math

import open_clip
import torch
from scipy import ndimage
from skimage.filters import threshold_otsu
from torch import Tensor
from torch.nn import functional
from torchvision.transforms.functional import normalize

from pleura_node.adaptation import frozen
from pleura_shared.networks import SIDE, resize

CLIP_SIDE = 320  # the paper's 1008 costs thirty times as much, for no better masks
_TEMPLATE = "a clean origami {}."  # the authors' own
_BACKGROUND = ("non-X-ray irradiated area", "X-ray exposure area of the body outside the thoracic cavity")
_ATTENDING_BLOCKS = 8


class PseudoLabeller:
    def __init__(self, prompts: list[str]) -> None:
        self._clip = frozen.clip()
        tokens = open_clip.tokenize([_TEMPLATE.format(prompt) for prompt in (*_BACKGROUND, *prompts)])
        words = functional.normalize(self._clip.encode_text(tokens.to(self._clip.logit_scale.device)))
        self._background, self._prompts = words[: len(_BACKGROUND)], words[len(_BACKGROUND) :]

    def __call__(self, film: Tensor) -> Tensor:
        """(1, 1, rows, columns) to one mask of zeros and ones for each prompt: (prompts, 256, 256)."""
        visual = self._clip.visual
        *blocks, last = visual.transformer.resblocks
        tokens, attention = self._embed(film), []
        for number, block in enumerate(blocks):
            if number > len(blocks) - _ATTENDING_BLOCKS:
                attention.append(_attention(block, block.ln_1(tokens)))
            tokens = block(tokens)
        normed = last.ln_1(tokens)
        transition = _transition(torch.stack([*attention, _attention(last, normed)]).mean(0))

        with torch.enable_grad():
            tokens = tokens + last.attention(normed.requires_grad_())
            tokens = visual.ln_post(tokens + last.mlp(last.ln_2(tokens)))
            embedding = functional.normalize(tokens[:, 1:].mean(1) @ visual.proj)[0]
            scores = [
                (100 * torch.cat([prompt[None], self._background]) @ embedding).softmax(0)[0]
                for prompt in self._prompts
            ]
            slopes = [torch.autograd.grad(score, normed, retain_graph=True)[0][0, 1:].mean(0) for score in scores]
        return torch.stack([_mask(normed.detach()[0, 1:] @ slope, transition) for slope in slopes])

    def _embed(self, film: Tensor) -> Tensor:
        visual = self._clip.visual
        large = functional.interpolate(film, CLIP_SIDE, mode="bicubic").repeat(1, 3, 1, 1)
        patches = visual.conv1(normalize(large, open_clip.OPENAI_DATASET_MEAN, open_clip.OPENAI_DATASET_STD))
        positions = visual.positional_embedding[1:].T.reshape(1, -1, *visual.grid_size)
        patches = (patches + resize(positions, patches.shape[-1])).flatten(2).mT
        first = (visual.class_embedding + visual.positional_embedding[0]).view(1, 1, -1)
        return visual.ln_pre(torch.cat([first, patches], 1))


def _attention(block: torch.nn.Module, normed: Tensor) -> Tensor:
    """Patch to patch, averaged over heads."""
    layer = block.get_submodule("attn")
    width, heads = normed.shape[-1], 12
    weight, bias = (layer.get_parameter(name)[: 2 * width] for name in ("in_proj_weight", "in_proj_bias"))
    queries, keys = functional.linear(normed[0], weight, bias).unflatten(1, (2, heads, -1)).permute(1, 2, 0, 3)
    return (queries @ keys.mT / math.sqrt(width / heads)).softmax(-1).mean(0)[1:, 1:]


def _transition(attention: Tensor) -> Tensor:
    for _ in range(3):
        attention = attention / attention.sum(0, keepdim=True)
        attention = attention / attention.sum(1, keepdim=True)
    return (attention + attention.T) / 2


def _mask(activation: Tensor, transition: Tensor) -> Tensor:
    side = math.isqrt(len(activation))
    cam = activation.relu().view(side, side)
    cam, boxed = cam - cam.min(), torch.zeros_like(cam)
    for box in ndimage.find_objects(ndimage.label((cam > 0.4 * cam.max()).cpu(), torch.ones(3, 3))[0]):
        boxed[box] = cam[box]
    refined = resize((transition @ (transition @ boxed.flatten())).view(1, 1, side, side), SIDE)[0, 0]
    return (refined > float(threshold_otsu(refined.cpu().numpy()))).float()
