"""OpenAI's frozen CLIP ViT-B/16, a tower at a time, so that the two are never in memory together."""

import copy
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor
from torch.nn import functional

from pleura_node.tvgtanet.downloads import CLIP
from pleura_shared.device import best_device
from pleura_shared.imports import variable_kept

ARCHITECTURE = "ViT-B-16-quickgelu"  # plain GELU would give silently different features


class Clip:
    def __init__(self) -> None:
        with variable_kept("TOKENIZERS_PARALLELISM"):
            import open_clip  # a stored model seldom needs it

        self._file, self._tokenize = CLIP.locate(), open_clip.tokenize
        self.mean, self.deviation = open_clip.OPENAI_DATASET_MEAN, open_clip.OPENAI_DATASET_STD
        with torch.device("meta"):
            self._hollow = open_clip.CLIP(**open_clip.get_model_config(ARCHITECTURE))

    def embed(self, texts: list[str]) -> Tensor:
        """Unit vectors. No token attends to a later one, so the padding, which is most of the work, is left out."""
        tokens, network = self._tokenize(texts), self._filled(visual=False)
        ends = tokens.argmax(1)
        length = int(ends.max()) + 1
        words = network.token_embedding(tokens[:, :length]) + network.positional_embedding[:length]
        words = network.transformer(words, attn_mask=torch.full((length, length), -torch.inf).triu(1))
        return functional.normalize(network.ln_final(words[range(len(texts)), ends]) @ network.text_projection)

    def image_tower(self) -> Any:
        return self._filled(visual=True).visual.to(best_device())

    def _filled(self, *, visual: bool) -> Any:
        network = copy.deepcopy(self._hollow)
        with safe_open(self._file, "pt") as file:
            names = [name for name in file.keys() if name.startswith("visual.") == visual]  # noqa: SIM118
            network.load_state_dict({name: file.get_tensor(name) for name in names}, strict=False, assign=True)
        return network.eval().requires_grad_(False)
