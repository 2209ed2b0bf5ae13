"""Masks from words: Grad-CAM on frozen CLIP, refined by its own attention."""

import math

import torch
from scipy import ndimage
from skimage.filters import threshold_otsu
from torch import Tensor
from torch.nn import functional
from torchvision.transforms.functional import normalize

from pleura_node.tvgtanet.backbones import WHOLE, Box
from pleura_node.tvgtanet.clip import Clip
from pleura_shared.device import best_device
from pleura_shared.model.networks import resize
from pleura_shared.structures import KNOWN

_TEMPLATE = "a clean origami {}."  # the authors' own
_BACKGROUND = ("non-X-ray irradiated area", "X-ray exposure area of the body outside the thoracic cavity")
_ATTENDING_BLOCKS = 8


class PseudoLabeller:
    def __init__(self, prompts: list[str], structures: tuple[str, ...], side: int) -> None:
        """A prompt competes with the authors' backgrounds for a chest, and otherwise with its own negation."""
        self._clip, self._side = Clip(), side
        in_chest = set(structures) & set(KNOWN)
        rivals = [[prompt, *(_BACKGROUND if in_chest else [f"non {prompt}"])] for prompt in prompts]
        texts = list(dict.fromkeys(text for own in rivals for text in own))
        words = self._clip.embed([_TEMPLATE.format(text) for text in texts]).to(best_device())
        self._rivals = [words[[texts.index(text) for text in own]] for own in rivals]
        self._visual = self._clip.image_tower()

    def __call__(self, image: Tensor, box: Box = WHOLE) -> Tensor:
        """(1, channels, side, side) to (prompts, side, side) masks of zeros and ones. CLIP sees only the `box`."""
        masks = image.new_zeros(len(self._rivals), *image.shape[-2:])
        masks[:, *box] = self._masks(image[:, :, *box])
        return masks

    def _masks(self, image: Tensor) -> Tensor:
        visual = self._visual
        *blocks, last = visual.transformer.resblocks
        tokens, attention = self._embed(image), image.new_zeros(())
        for number, block in enumerate(blocks):
            if number > len(blocks) - _ATTENDING_BLOCKS:
                attention = attention + _attention(block, block.ln_1(tokens))
            tokens = block(tokens)
        normed = last.ln_1(tokens)
        transition = _transition(attention + _attention(last, normed))

        with torch.enable_grad():
            tokens = tokens + last.attention(normed.requires_grad_())
            tokens = visual.ln_post(tokens + last.mlp(last.ln_2(tokens)))
            embedding = functional.normalize(tokens[:, 1:].mean(1) @ visual.proj)[0]
            scores = [(100 * words @ embedding).softmax(0)[0] for words in self._rivals]
            slopes = [torch.autograd.grad(score, normed, retain_graph=True)[0][0, 1:].mean(0) for score in scores]
        size = image.shape[-2], image.shape[-1]
        return torch.stack([_mask(normed.detach()[0, 1:] @ slope, transition, size) for slope in slopes])

    def _embed(self, image: Tensor) -> Tensor:
        visual = self._visual
        large = functional.interpolate(image, self._side, mode="bicubic").expand(-1, 3, -1, -1)
        patches = visual.conv1(normalize(large, self._clip.mean, self._clip.deviation))
        positions = visual.positional_embedding[1:].T.reshape(1, -1, *visual.grid_size)
        patches = (patches + resize(positions, patches.shape[-1])).flatten(2).mT
        first = (visual.class_embedding + visual.positional_embedding[0]).view(1, 1, -1)
        return visual.ln_pre(torch.cat([first, patches], 1))


def _attention(block: torch.nn.Module, normed: Tensor) -> Tensor:
    """Patch to patch, summed over heads. A few rows at a time, for the whole would take gigabytes at 1008 px."""
    layer = block.get_submodule("attn")
    width, heads = normed.shape[-1], 12
    weight, bias = (layer.get_parameter(name)[: 2 * width] for name in ("in_proj_weight", "in_proj_bias"))
    queries, keys = functional.linear(normed[0], weight, bias).unflatten(1, (2, heads, -1)).permute(1, 2, 0, 3)
    rows = (queries / math.sqrt(width / heads)).split(64, 1)
    return torch.cat([(some @ keys.mT).softmax(-1).sum(0) for some in rows])[1:, 1:]


def _transition(attention: Tensor) -> Tensor:
    for _ in range(3):
        attention = attention / attention.sum(0, keepdim=True)
        attention = attention / attention.sum(1, keepdim=True)
    return (attention + attention.T) / 2


def _mask(activation: Tensor, transition: Tensor, size: tuple[int, int]) -> Tensor:
    side = math.isqrt(len(activation))
    cam = activation.relu().view(side, side)
    cam, boxed = cam - cam.min(), torch.zeros_like(cam)
    for box in ndimage.find_objects(ndimage.label((cam > 0.4 * cam.max()).cpu(), torch.ones(3, 3))[0]):
        boxed[box] = cam[box]
    refined = resize((transition @ (transition @ boxed.flatten())).view(1, 1, side, side), size)[0, 0]
    return (refined > float(threshold_otsu(refined.cpu().numpy()))).float()
