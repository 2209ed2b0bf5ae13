"""TVGTANet's prediction, and its fusion with the compact network's."""

from typing import Self

import torch
from skimage.filters import threshold_otsu
from torch import Tensor, nn
from torch.nn import functional

from pleura_node.adaptation import frozen
from pleura_node.adaptation.adapter import Adapter, make_adapters
from pleura_node.adaptation.fitting import Films
from pleura_shared.card import Fusion
from pleura_shared.device import best_device
from pleura_shared.errors import PleuraError
from pleura_shared.model import Model
from pleura_shared.networks import SIDE, resize

_SHARPNESS = 8.0  # the logit of a pixel that stands as far above the threshold as the usual foreground pixel


class Matcher(nn.Module):
    """One level's adapter, and the adapted supports that a query's pixels are compared with."""

    keys: Tensor  # (support pixels, channels)
    values: Tensor  # (support pixels, 2 * structures): the masks, then whether each is labelled

    def __init__(self, adapter: Adapter, keys: Tensor, values: Tensor) -> None:
        super().__init__()
        self.adapter = adapter
        self.register_buffer("keys", keys)
        self.register_buffer("values", values)

    def forward(self, features: Tensor) -> Tensor:
        """(2, structures, rows, columns): the dense cross-attention map, and the classifier's."""
        query = self.adapter(features.permute(0, 2, 3, 1))
        attention = (query.flatten(0, 2) / query.shape[-1] ** 0.5 @ self.keys.T).softmax(1)
        inside, labelled = (attention @ self.values).T.unflatten(1, query.shape[1:3]).chunk(2)
        return torch.stack([inside / labelled.clamp(min=1e-12), self.adapter.classify(query)[0].sigmoid()])


class Branch(nn.Module):
    def __init__(self, matchers: list[Matcher], fusion: tuple[Fusion, ...]) -> None:
        super().__init__()
        self.matchers, self._fusion, self._labeller = nn.ModuleList(matchers), fusion, None
        if any(one.clip for one in fusion):
            from pleura_node.adaptation.pseudo_labels import PseudoLabeller

            self._labeller = PseudoLabeller([one.prompt for one in fusion])

    @classmethod
    @torch.no_grad()
    def from_supports(cls, adapters: list[Adapter], supports: Films, fusion: tuple[Fusion, ...]) -> Self:
        labelled = supports.labelled[..., None, None].expand_as(supports.masks)
        planes, matchers = torch.cat([supports.masks, labelled], 1), []
        for adapter, features in zip(
            adapters, frozen.backbone_levels(frozen.standardise(supports.images)), strict=True
        ):
            values = functional.adaptive_avg_pool2d(planes, features.shape[-1]).permute(0, 2, 3, 1).flatten(0, 2)
            matchers.append(Matcher(adapter, adapter(features.permute(0, 2, 3, 1)).flatten(0, 2), values))
        return cls(matchers, fusion)

    @classmethod
    def restore(cls, model: Model) -> Self:
        stored, adapters = model.branch, make_adapters(len(model.card.structures))
        try:
            matchers = [
                Matcher(one, stored[f"matchers.{i}.keys"], stored[f"matchers.{i}.values"])
                for i, one in enumerate(adapters)
            ]
            branch = cls(matchers, model.card.fusion)
            branch.load_state_dict(stored)
        except (KeyError, RuntimeError) as error:
            raise PleuraError("The adapted model is damaged: its adapters do not fit.") from error
        frozen.resnet()  # so that a failed download stops the job at its start
        return branch.to(best_device())

    def forward(self, film: Tensor) -> Tensor:
        """(structures, 256, 256) logits, which are zero at the paper's threshold: the larger of Otsu's and the mean."""
        levels = frozen.backbone_levels(frozen.standardise(film))
        finest = levels[0].shape[-1]
        maps = torch.stack(
            [resize(matcher(level), finest) for matcher, level in zip(self.matchers, levels, strict=True)]
        )
        joined = resize(maps.mean((0, 1))[None], SIDE)[0]
        if self._labeller:
            joined = joined.lerp(
                self._labeller(film), joined.new_tensor([one.clip for one in self._fusion])[:, None, None]
            )
        return torch.stack([_logits(plane) for plane in joined])

    def fuse(self, film: Tensor, logits: Tensor) -> Tensor:
        return logits.lerp(self(film), logits.new_tensor([one.branch for one in self._fusion])[:, None, None])


def _logits(plane: Tensor) -> Tensor:
    above = plane - max(float(threshold_otsu(plane.cpu().numpy())), float(plane.mean()))
    return _SHARPNESS * above / (above.relu().sum() / (above > 0).sum().clamp(min=1) + 1e-9)
