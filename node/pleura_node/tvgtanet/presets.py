"""The two ways to run TVGTANet. Both go through the same code."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial

from torch import nn, optim

from pleura_node.imaging.film import InputFormat


@dataclass(frozen=True)
class Preset:
    name: str
    input_format: InputFormat
    clip_side: int
    doubts_clip: bool  # whether CLIP's prompt is chosen, and its loss weighed, by how well it fits the labels
    width: int  # of the adapted features
    optimiser: Callable[[Iterable[nn.Parameter]], optim.Optimizer]
    shear: int  # the largest, in degrees
    anchors: int | None  # positions that stand for all in the dense loss; None takes them all
    keys: int | None  # pixels that stand for all the supports' in the attention; None takes them all
    cosine_scale: float | None  # of the attention's cosines; None for the plain scaled dot product
    thresholded: bool  # whether the map is cut at the authors' threshold, and not taken as a probability
    classifier_share: float  # of the prediction; the attention maps have the rest
    clip_share: float  # of the prediction, if CLIP's masks fit the labels well


DEFAULT = Preset(
    "default",
    InputFormat(),
    clip_side=224,
    doubts_clip=True,
    width=32,
    optimiser=partial(optim.Adam, lr=0.02),
    shear=8,
    anchors=64,
    keys=1024,
    cosine_scale=25,
    thresholded=False,
    classifier_share=0.5,
    clip_share=0,
)
PAPER = Preset(
    "paper",
    InputFormat(400, colour=True),
    clip_side=1008,
    doubts_clip=False,
    width=64,
    optimiser=partial(optim.SGD, lr=0.01),
    shear=20,
    anchors=None,
    keys=None,
    cosine_scale=None,
    thresholded=True,
    classifier_share=1 / 14,  # one more map beside the 13 levels
    clip_share=1 / 14,
)
PRESETS = {preset.name: preset for preset in (DEFAULT, PAPER)}
