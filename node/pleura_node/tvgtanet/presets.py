"""The two ways to run TVGTANet. Both go through the same code."""

from dataclasses import dataclass

from pleura_node.imaging.film import InputFormat


@dataclass(frozen=True)
class Preset:
    name: str
    input_format: InputFormat
    clip_side: int
    anchors: int | None  # positions that stand for all in the dense loss; None takes them all
    doubts_clip: bool  # whether CLIP's prompt is chosen, and its loss weighed, by how well it fits the labels
    classifier_share: float  # of the prediction; the attention maps have the rest


DEFAULT = Preset("default", InputFormat(), clip_side=320, anchors=256, doubts_clip=True, classifier_share=0.5)
PAPER = Preset(
    "paper", InputFormat(400, colour=True), clip_side=1008, anchors=None, doubts_clip=False, classifier_share=1 / 14
)
PRESETS = {preset.name: preset for preset in (DEFAULT, PAPER)}
