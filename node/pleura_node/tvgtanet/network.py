"""TVGTANet's prediction: a query's pixels attend to the supports', at each level of the backbone."""

from typing import Self

import torch
from skimage.filters import threshold_otsu
from torch import Tensor, nn
from torch.nn import functional

from pleura_node.tvgtanet.adapter import Adapter
from pleura_node.tvgtanet.adapter_training import Films
from pleura_node.tvgtanet.backbones import Backbone, ResNet
from pleura_node.tvgtanet.crf import refine
from pleura_node.tvgtanet.presets import PAPER, Preset
from pleura_node.tvgtanet.pseudo_labels import PseudoLabeller
from pleura_shared.device import best_device, seeded
from pleura_shared.errors import PleuraError
from pleura_shared.model.card import Recipe
from pleura_shared.model.file import Model
from pleura_shared.model.networks import resize

_SHARPNESS = 8.0  # the logit of a pixel that stands as far above the threshold as the usual foreground pixel
_DOUBT = 1e-3  # no probability is nearer to 0 or 1
_FAR_FROM_EDGES = 0.05  # such a pixel's chance to be a key, against one on an edge


class Matcher(nn.Module):
    """One level's adapter, and the adapted supports that a query's pixels are compared with."""

    def __init__(self, adapter: Adapter) -> None:
        super().__init__()
        self.adapter = adapter
        self.keys: Tensor = nn.Buffer(torch.empty(0))  # (support pixels, channels)
        self.values: Tensor = nn.Buffer(torch.empty(0))  # (support pixels, 2 * structures): masks, then if labelled

    def take_supports(self, features: Tensor, planes: Tensor, limit: int | None) -> None:
        """With a `limit`, pixels are drawn mostly near the masks' edges, and weighed so as to stand for all."""
        self.keys = self.adapter(features.permute(0, 2, 3, 1)).flatten(0, 2)
        self.values = planes.permute(0, 2, 3, 1).flatten(0, 2)
        if limit:
            edges = functional.max_pool2d(planes, 5, 1, 2) + functional.max_pool2d(-planes, 5, 1, 2)
            chances = (edges.amax(1).flatten() + _FAR_FROM_EDGES).cpu()
            drawn, times = torch.multinomial(chances, limit, replacement=True).unique(return_counts=True)
            weights = (times / chances[drawn]).to(planes.device)
            self.keys, self.values = self.keys[drawn], self.values[drawn] * weights[:, None]

    def forward(self, features: Tensor, cosine_scale: float | None) -> Tensor:
        """(2, structures, rows, columns): the dense cross-attention map, and the classifier's."""
        query = self.adapter(features.permute(0, 2, 3, 1))
        spare = -self.values.shape[1] % query.shape[-1]  # the fused kernel wants equal widths
        values = functional.pad(self.values, (0, spare))
        queries, keys, values = (part[None, None] for part in (query.flatten(0, 2), self.keys, values))
        if cosine_scale:
            queries, keys = functional.normalize(queries, dim=-1), functional.normalize(keys, dim=-1)
        attended = functional.scaled_dot_product_attention(queries, keys, values, scale=cosine_scale)[0, 0]
        inside, labelled = attended.T[: self.values.shape[1]].unflatten(1, query.shape[1:3]).chunk(2)
        return torch.stack([inside / labelled.clamp(min=1e-12), self.adapter.classify(query)[0].sigmoid()])


class Branch(nn.Module):
    def __init__(
        self, backbone: Backbone, adapters: list[Adapter], structures: tuple[str, ...], recipe: Recipe, preset: Preset
    ) -> None:
        super().__init__()
        self._backbone, self.structures = backbone, structures
        self._matchers = [Matcher(adapter) for adapter in adapters]
        self.matchers, self.recipe, self.preset = nn.ModuleList(self._matchers), recipe, preset
        wanted = any(recipe.clip_shares)
        self._labeller = PseudoLabeller(list(recipe.prompts), structures, self.preset.clip_side) if wanted else None

    @classmethod
    def restore(cls, model: Model) -> Self:
        """Only the paper's preset is ever stored."""
        structures, recipe = model.card.structures, model.card.recipe
        assert recipe
        with seeded(0):  # making layers draws random numbers
            adapters = [Adapter(channels, len(structures), PAPER.width) for channels in ResNet.CHANNELS]
            branch = cls(ResNet(), adapters, structures, recipe, PAPER)
        try:
            for index, matcher in enumerate(branch._matchers):
                matcher.keys, matcher.values = (model.branch[f"matchers.{index}.{name}"] for name in ("keys", "values"))
            branch.load_state_dict(model.branch)
        except (KeyError, RuntimeError) as error:
            raise PleuraError("The adapted model is damaged: its adapters do not fit.") from error
        return branch.to(best_device())

    @torch.no_grad()
    def take_supports(self, supports: Films) -> None:
        planes = torch.cat([supports.masks, supports.labelled[..., None, None].expand_as(supports.masks)], 1)
        levels = self._backbone.levels(self._backbone.standardise(supports.images))
        for matcher, features in zip(self._matchers, levels, strict=True):
            matcher.take_supports(features, resize(planes, features.shape[-1]), self.preset.keys)

    @torch.no_grad()
    def forward(self, image: Tensor) -> Tensor:
        """(1, channels, side, side) to (structures, side, side) logits."""
        levels = self._backbone.levels(self._backbone.standardise(image))
        finest, scale = levels[0].shape[-1], self.preset.cosine_scale
        maps = [resize(matcher(level, scale), finest) for matcher, level in zip(self._matchers, levels, strict=True)]
        attention, classifier = resize(torch.stack(maps).mean(0), image.shape[-1])
        joined = attention.lerp(classifier, self.preset.classifier_share)
        if self._labeller:
            joined = joined.lerp(self._labeller(image), joined.new_tensor(self.recipe.clip_shares)[:, None, None])
        logits = torch.stack([_thresholded(one) for one in joined]) if self.preset.thresholded else joined.logit(_DOUBT)
        return refine(logits, image[0]) if self.recipe.crf else logits


def _thresholded(plane: Tensor) -> Tensor:
    """Logits, zero at the authors' threshold: the larger of the mean, and Otsu's less the range's lowest twentieth."""
    low, high = plane.aminmax()
    above = plane - max(
        float(threshold_otsu(plane[plane >= low.lerp(high, 12 / 255)].cpu().numpy())), float(plane.mean())
    )
    return _SHARPNESS * above / (above.relu().sum() / (above > 0).sum().clamp(min=1) + 1e-9)
