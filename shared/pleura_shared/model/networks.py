"""CoDA-Few (Pinto et al., VISAPP 2023), at a size that differential privacy's noise allows.

Images are (batch, 1, 256, 256), from 0 to 1, bone bright. No layer keeps or uses batch statistics, so one
patient's gradient never depends on another's film.
"""

from itertools import pairwise
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional

SIDE = 256
CONTENT = 16  # channels of the content code, which has a quarter of the image's side
STYLE = 8  # length of a style code
CRITIC = 24  # length of a discriminator feature
WIDTHS = (CONTENT, 32, 48, 64, 64)  # of the U-Net, from 64 px down to 4 px


def resize(maps: Tensor, size: int | tuple[int, int]) -> Tensor:
    return functional.interpolate(maps, size, mode="bilinear")


def _block(inputs: int, outputs: int, stride: int = 1, kernel: int = 3) -> nn.Sequential:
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
    """An image to its site-independent content code."""

    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Sequential(_block(1, 24, stride=4, kernel=8), _block(24, CONTENT))
        self.residual = _block(CONTENT, CONTENT)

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

    def __init__(self) -> None:
        super().__init__()
        self.mlp = nn.Sequential(nn.Linear(STYLE, 32), nn.SiLU(), nn.Linear(32, 6 * CONTENT + 2))
        self.layers = nn.ModuleList(
            nn.Conv2d(CONTENT, CONTENT, kernel, padding=kernel // 2, bias=False) for kernel in (3, 3, 1)
        )
        self.pixels = nn.Conv2d(CONTENT, 16, 3, padding=1)

    def forward(self, content: Tensor, style: Tensor) -> Tensor:
        *adain, tone = self.mlp(style)[:, :, None, None].split(2 * CONTENT, 1)
        for layer, moments in zip(self.layers, adain, strict=True):
            scale, shift = moments.chunk(2, 1)
            normal = functional.group_norm(layer(content), CONTENT)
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


class SiteLook(nn.Module):
    """All that other sites learn of one site's films. It stands in for the paper's batch from that site."""

    def __init__(self) -> None:
        super().__init__()
        self.style = nn.Parameter(torch.zeros(STYLE))
        self.mean_feature = nn.Parameter(torch.zeros(CRITIC))
        self.head = nn.Conv2d(CRITIC, 1, 1)


class StructureHead(nn.Module):
    """One structure's logits. Only the sites that label the structure train it."""

    def __init__(self) -> None:
        super().__init__()
        self.fine = nn.Conv2d(WIDTHS[0], 1, 3, padding=1)
        self.coarse = nn.Conv2d(WIDTHS[2], 1, 3, padding=1)

    def forward(self, fine: Tensor, coarse: Tensor) -> Tensor:
        return self.fine(fine) + resize(self.coarse(coarse), fine.shape[-1])


class Segmenter(nn.Module):
    """The asymmetric U-Net: it starts from the content code, so it lacks the first two encoder stages."""

    def __init__(self) -> None:
        super().__init__()
        self.down = nn.ModuleList(nn.Sequential(_block(a, b, stride=2), _block(b, b)) for a, b in pairwise(WIDTHS))
        self.position = nn.Conv2d(2, WIDTHS[1], 1)
        self.narrow = nn.ModuleList(nn.Conv2d(b, a, 1, bias=False) for a, b in pairwise(WIDTHS))
        self.up = nn.ModuleList(_block(a, a) for a in WIDTHS[:-1])

    def forward(self, content: Tensor) -> tuple[Tensor, Tensor]:
        """Features at 64 px and at 16 px."""
        levels = [content, self.down[0](content)]
        axis = torch.linspace(-1, 1, levels[1].shape[-1], device=content.device)
        levels[1] = levels[1] + self.position(torch.stack(torch.meshgrid(axis, axis, indexing="ij"))[None])
        for down in self.down[1:]:
            levels.append(down(levels[-1]))
        for i in reversed(range(len(self.up))):
            levels[i] = self.up[i](levels[i] + resize(self.narrow[i](levels[i + 1]), levels[i].shape[-1]))
        return levels[0], levels[2]


class CoDAFew(nn.Module):
    def __init__(self, structures: int, sites: int) -> None:
        super().__init__()
        self.content, self.style, self.decoder = ContentEncoder(), StyleEncoder(), Decoder()
        self.discriminator, self.segmenter = Discriminator(), Segmenter()
        self.heads = nn.ModuleList(StructureHead() for _ in range(structures))
        self.looks = nn.ModuleList(SiteLook() for _ in range(sites))
        self.to(memory_format=torch.channels_last)

    def look(self, site: int) -> SiteLook:
        return cast(SiteLook, self.looks[site])

    def logits(self, content: Tensor) -> Tensor:
        """(batch, structures, 64, 64). Enlarge them bilinearly to the grid that is wanted."""
        features = self.segmenter(content)
        return torch.cat([head(*features) for head in self.heads], 1).contiguous()

    def forward(self, images: Tensor) -> Tensor:
        return self.logits(self.content(images))

    def translate(self, images: Tensor, site: int) -> Tensor:
        """The same anatomy in a site's look."""
        return self.decoder(self.content(images), self.look(site).style[None]).clamp(0, 1)
