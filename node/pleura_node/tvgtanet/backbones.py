"""The two frozen networks. They are never trained."""

from functools import cache
from typing import Any

import timm
import torch
from safetensors.torch import load_file
from torch import Tensor
from torchvision.transforms.functional import normalize

from pleura_node.tvgtanet.downloads import CLIP, RESNET
from pleura_shared.device import best_device
from pleura_shared.imports import variable_kept

CHANNELS = (512,) * 4 + (1024,) * 6 + (2048,) * 3


@cache
def resnet() -> Any:
    with torch.device("meta"):
        network: Any = timm.create_model("resnet50")
    network.load_state_dict(load_file(RESNET.locate()), assign=True)
    return network.eval().requires_grad_(False).to(best_device(), memory_format=torch.channels_last)


def open_clip() -> Any:
    """The library. It is slow to import, and a stored model seldom needs it."""
    with variable_kept("TOKENIZERS_PARALLELISM"):
        import open_clip
    return open_clip


def load_clip() -> Any:
    """OpenAI's ViT-B/16. It was trained with QuickGELU, and plain GELU would give silently different features."""
    network = open_clip().create_model("ViT-B-16-quickgelu", str(CLIP.locate()), device=best_device())
    return network.eval().requires_grad_(False)


def standardise(images: Tensor) -> Tensor:
    """Grey or RGB from 0 to 1, to what ResNet-50 expects."""
    return normalize(images.expand(-1, 3, -1, -1), timm.data.IMAGENET_DEFAULT_MEAN, timm.data.IMAGENET_DEFAULT_STD)


@torch.no_grad()
def backbone_levels(images: Tensor) -> list[Tensor]:
    """The output of each bottleneck after the first stage, before its last ReLU."""
    net, levels = resnet(), []
    x = net.layer1(net.maxpool(net.act1(net.bn1(net.conv1(images.contiguous(memory_format=torch.channels_last))))))
    for block in (*net.layer2, *net.layer3, *net.layer4):
        residual = block.bn3(block.conv3(block.bn2(block.conv2(block.bn1(block.conv1(x)).relu_())).relu_()))
        levels.append(residual.add_(block.downsample(x) if block.downsample else x))
        x = levels[-1].relu()
    return levels
