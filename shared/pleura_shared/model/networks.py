"""CoDA-Few (Pinto et al., VISAPP 2023), at a size that differential privacy's noise allows.

Images are (batch, 1, side, side), from 0 to 1, bone bright. No layer keeps or uses batch statistics, so one
patient's gradient never depends on another's film.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from pleura_shared.device import seeded
from pleura_shared.model.dimensions import Dimensions

STYLE = 8  # length of a style code
CRITIC = 24  # length of a discriminator feature
_COARSE = 2  # the level of the U-Net that gives a head its wider context


def resize(maps: Tensor, size: int | tuple[int, int]) -> Tensor:
    return functional.interpolate(maps, size, mode="bilinear")


def conv_block(inputs: int, outputs: int, stride: int = 1, kernel: int = 3) -> nn.Sequential:
    convolution = nn.Conv2d(inputs, outputs, kernel, stride, (kernel - stride + 1) // 2, bias=False)
    return nn.Sequential(convolution, nn.GroupNorm(outputs // 8, outputs), nn.SiLU())


def _pyramid(activation: nn.Module) -> nn.Sequential:
    """Features at a sixteenth of the side. There is no normalisation, because it would erase the style."""
    return nn.Sequential(
        nn.Conv2d(1, 8, 4, 4),
        activation,
        nn.Conv2d(8, 16, 4, 2, 1),
        activation,
        nn.Conv2d(16, CRITIC, 4, 2, 1),
        activation,
    )


class ContentEncoder(nn.Module):
    """An image to its site-independent content code, which has a quarter of its side."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.stem = nn.Sequential(conv_block(1, 24, stride=4, kernel=8), conv_block(24, width))
        self.residual = conv_block(width, width)

    def forward(self, images: Tensor) -> Tensor:
        standard = functional.layer_norm(images, images.shape[1:], eps=1e-6)
        code = self.stem(standard).contiguous(memory_format=torch.channels_last)
        return code + self.residual(code)


class StyleEncoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.features = _pyramid(nn.SiLU())
        self.code = nn.Linear(CRITIC, STYLE)

    def forward(self, images: Tensor) -> Tensor:
        return self.code(self.features(4 * images - 2).mean((2, 3))).tanh()


class Decoder(nn.Module):
    """A content code and a style code to an image, through adaptive instance normalisation (AdaIN)."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.width = width
        self.mlp = nn.Sequential(nn.Linear(STYLE, 32), nn.SiLU(), nn.Linear(32, 6 * width + 2))
        self.layers = nn.ModuleList(
            nn.Conv2d(width, width, kernel, padding=kernel // 2, bias=False) for kernel in (3, 3, 1)
        )
        self.pixels = nn.Conv2d(width, 16, 3, padding=1)

    def forward(self, content: Tensor, style: Tensor) -> Tensor:
        *adain, tone = self.mlp(style)[:, :, None, None].split(2 * self.width, 1)
        for layer, moments in zip(self.layers, adain, strict=True):
            scale, shift = moments.chunk(2, 1)
            normal = functional.group_norm(layer(content), self.width)
            content = content + functional.silu(normal * (1 + scale) + shift)
        gain, level = tone.chunk(2, 1)
        return 0.5 + level + 0.2 * (1 + gain) * functional.pixel_shuffle(self.pixels(content), 4)


class Discriminator(nn.Module):
    """Features that all sites share. Each site's own head turns them into a map of scores."""

    def __init__(self) -> None:
        super().__init__()
        self.features = _pyramid(nn.LeakyReLU(0.2))

    def forward(self, images: Tensor) -> Tensor:
        return self.features(4 * images - 2)


class SiteStyle(nn.Module):
    """All that other sites learn of one site's films. It stands in for the paper's batch from that site."""

    def __init__(self) -> None:
        super().__init__()
        self.style = nn.Parameter(torch.zeros(STYLE))
        self.mean_feature = nn.Parameter(torch.zeros(CRITIC))
        self.head = nn.Conv2d(CRITIC, 1, 1)


class StructureHead(nn.Module):
    """The weights of one structure's logits. Only the sites that label the structure train it."""

    def __init__(self, widths: tuple[int, ...]) -> None:
        super().__init__()
        self.fine = nn.Conv2d(widths[0], 1, 3, padding=1)
        self.coarse = nn.Conv2d(widths[_COARSE], 1, 3, padding=1)


class Segmenter(nn.Module):
    """The asymmetric U-Net: it starts from the content code, so it lacks the first two encoder stages."""

    def __init__(self, widths: tuple[int, ...]) -> None:
        super().__init__()
        self.down = nn.ModuleList(
            nn.Sequential(conv_block(a, b, stride=2), conv_block(b, b)) for a, b in pairwise(widths)
        )
        self.position = nn.Conv2d(2, widths[1], 1)
        self.narrow = nn.ModuleList(nn.Conv2d(b, a, 1, bias=False) for a, b in pairwise(widths))
        self.up = nn.ModuleList(conv_block(a, a) for a in widths[:-1])

    def forward(self, content: Tensor) -> tuple[Tensor, Tensor]:
        """Features at the content code's side, and at a quarter of that."""
        levels = self.levels(content)
        return levels[0], levels[_COARSE]

    def levels(self, content: Tensor) -> list[Tensor]:
        """The decoder's features, the finest first."""
        levels = [content, self.down[0](content)]
        axis = torch.linspace(-1, 1, levels[1].shape[-1], device=content.device)
        grid = torch.stack(torch.meshgrid(axis, axis, indexing="ij")).expand(content.shape[0], -1, -1, -1)
        levels[1] = levels[1] + self.position(grid)
        for down in self.down[1:]:
            levels.append(down(levels[-1]))
        for i in reversed(range(len(self.up))):
            levels[i] = self.up[i](levels[i] + resize(self.narrow[i](levels[i + 1]), levels[i].shape[-1]))
        return levels


class CoDAFew(nn.Module):
    def __init__(self, dimensions: Dimensions, structures: int, sites: int, seed: int = 0) -> None:
        super().__init__()
        self.side, widths = dimensions.side, dimensions.widths
        with seeded(seed):
            self.content, self.style, self.decoder = ContentEncoder(widths[0]), StyleEncoder(), Decoder(widths[0])
            self.discriminator, self.segmenter = Discriminator(), Segmenter(widths)
            self.heads = nn.ModuleList(StructureHead(widths) for _ in range(structures))
            self.looks = nn.ModuleList(SiteStyle() for _ in range(sites))  # the name that model files have for them
        self.to(memory_format=torch.channels_last)

    def site_style(self, site: int) -> SiteStyle:
        return cast(SiteStyle, self.looks[site])

    def at_own_size(self, planes: Tensor) -> Tensor:
        return planes if planes.shape[-1] == self.side else functional.adaptive_avg_pool2d(planes, self.side)

    def logits(self, content: Tensor, heads: Sequence[int] | None = None) -> Tensor:
        """(batch, structures, side / 4, side / 4). Enlarge them bilinearly to the grid that is wanted."""
        fine, coarse = self.segmenter(content)
        return joined(*self.head_maps(fine, coarse, heads))

    def head_maps(self, fine: Tensor, coarse: Tensor, heads: Sequence[int] | None = None) -> tuple[Tensor, Tensor]:
        """A convolution with one output costs about as much as one with eight, so the heads run as one."""
        chosen = [cast(StructureHead, self.heads[i]) for i in (range(len(self.heads)) if heads is None else heads)]
        return _as_one([head.fine for head in chosen], fine), _as_one([head.coarse for head in chosen], coarse)

    def forward(self, images: Tensor, heads: Sequence[int] | None = None) -> Tensor:
        return self.logits(self.content(self.at_own_size(images)), heads)

    def translate(self, images: Tensor, site: int) -> Tensor:
        """The same anatomy in a site's style."""
        drawn = self.decoder(self.content(self.at_own_size(images)), self.site_style(site).style[None])
        return resize(drawn, images.shape[-1]).clamp(0, 1)


def joined(detail: Tensor, context: Tensor) -> Tensor:
    """The logits, from the heads' two maps."""
    return (detail + resize(context, detail.shape[-1])).contiguous()


def _as_one(layers: list[nn.Conv2d], features: Tensor) -> Tensor:
    weight = torch.cat([layer.weight for layer in layers])
    bias = torch.cat([cast(Tensor, layer.bias) for layer in layers])
    return functional.conv2d(features, weight, bias, padding=1)
