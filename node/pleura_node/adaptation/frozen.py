"""The two frozen networks. They are downloaded once, and never trained."""

import logging
from functools import cache
from typing import Any

import timm
import torch
from huggingface_hub import hf_hub_download, try_to_load_from_cache
from safetensors.torch import load_file
from torch import Tensor
from torchvision.transforms.functional import normalize

from pleura_shared.device import best_device
from pleura_shared.errors import PleuraError
from pleura_shared.progress import say

# Repository, file and commit. An adapted model's adapters fit these exact weights and no others.
_RESNET = "timm/resnet50.tv_in1k", "model.safetensors", "78f3ecfdb38e06d9b8397f662e7ab8fee96026fa"
_CLIP = (
    "timm/vit_base_patch16_clip_224.openai",
    "open_clip_model.safetensors",
    "977e3dd0ec55ab8da155f2fbeb6b5f54948b6e3d",
)
CHANNELS = (512,) * 4 + (1024,) * 6 + (2048,) * 3


def _weights(repository: str, file: str, commit: str) -> str:
    if isinstance(cached := try_to_load_from_cache(repository, file, revision=commit), str):
        return cached
    say(f"Downloading {repository}. This happens once.")
    try:
        return hf_hub_download(repository, file, revision=commit)
    except Exception as error:  # the hub's client raises many kinds
        raise PleuraError(
            f"Could not download {repository} from huggingface.co ({type(error).__name__}). Without internet, copy "
            "the Hugging Face cache from a machine that has run `pleura adapt`, and point HF_HOME at it."
        ) from error


@cache
def resnet() -> Any:
    with torch.device("meta"):
        network: Any = timm.create_model("resnet50")
    network.load_state_dict(load_file(_weights(*_RESNET)), assign=True)
    return network.eval().requires_grad_(False).to(best_device(), memory_format=torch.channels_last)


@cache
def clip() -> Any:
    """OpenAI's ViT-B/16. It was trained with QuickGELU, and plain GELU would give silently different features."""
    import open_clip

    logging.getLogger("open_clip").setLevel(logging.ERROR)
    return (
        open_clip.create_model("ViT-B-16-quickgelu", _weights(*_CLIP), device=best_device())
        .eval()
        .requires_grad_(False)
    )


def standardise(grey: Tensor) -> Tensor:
    """(batch, 1, rows, columns) from 0 to 1, to what ResNet-50 expects."""
    return normalize(grey.repeat(1, 3, 1, 1), timm.data.IMAGENET_DEFAULT_MEAN, timm.data.IMAGENET_DEFAULT_STD)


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
