"""The frozen networks whose levels TVGTANet adapts."""

from functools import cache
from typing import Any

import timm
import torch
from safetensors.torch import load_file
from torch import Tensor
from torch.nn import functional
from torchvision.transforms.functional import normalize

from pleura_node.tvgtanet.downloads import RESNET
from pleura_shared.device import best_device
from pleura_shared.model.file import Model
from pleura_shared.model.networks import CoDAFew, resize
from pleura_shared.model.segmentation import SegmentationModule

Box = tuple[slice, slice]  # rows and columns
WHOLE = (slice(None), slice(None))
_MARGIN = 8  # pixels round the lungs


class Federated:
    """The three finest levels of the federated network's decoder.

    A fine level alone does not know which organ an edge belongs to, so they are stacked on one grid.
    """

    SIDE = 48

    def __init__(self, network: CoDAFew) -> None:
        self._network = network.to(best_device())
        self._lungs = SegmentationModule(Model.load(), ("lungs",)).to(best_device())

    @torch.no_grad()
    def subject(self, image: Tensor) -> Box:
        """The chest. CLIP finds the lungs better when it is shown nothing else."""
        inside = (self._lungs(image)[0, 0] > 0).nonzero()
        if not len(inside):
            return WHOLE
        (top, left), (bottom, right) = (inside.amin(0) - _MARGIN).relu().tolist(), (inside.amax(0) + _MARGIN).tolist()
        return slice(top, bottom), slice(left, right)

    def standardise(self, images: Tensor) -> Tensor:
        return self._network.at_own_size(images)

    @torch.no_grad()
    def levels(self, images: Tensor) -> list[Tensor]:
        finest = self._network.segmenter.levels(self._network.content(images))[:3]
        return [torch.cat([resize(functional.normalize(level), self.SIDE) for level in finest], 1)]


class ResNet:
    """The paper's: the output of each of ResNet-50's bottlenecks after the first stage, before its last ReLU."""

    CHANNELS = (512,) * 4 + (1024,) * 6 + (2048,) * 3

    def __init__(self) -> None:
        self._network = _resnet()

    def subject(self, image: Tensor) -> Box:
        return WHOLE

    def standardise(self, images: Tensor) -> Tensor:
        """From grey or RGB, from 0 to 1."""
        return normalize(images.expand(-1, 3, -1, -1), timm.data.IMAGENET_DEFAULT_MEAN, timm.data.IMAGENET_DEFAULT_STD)

    @torch.no_grad()
    def levels(self, images: Tensor) -> list[Tensor]:
        net, levels = self._network, []
        x = net.conv1(images.contiguous(memory_format=torch.channels_last))
        x = net.layer1(net.maxpool(net.act1(net.bn1(x))))
        for block in (*net.layer2, *net.layer3, *net.layer4):
            residual = block.bn3(block.conv3(block.bn2(block.conv2(block.bn1(block.conv1(x)).relu_())).relu_()))
            levels.append(residual.add_(block.downsample(x) if block.downsample else x))
            x = levels[-1].relu()
        return levels


Backbone = Federated | ResNet


@cache
def _resnet() -> Any:
    with torch.device("meta"):
        network: Any = timm.create_model("resnet50")
    network.load_state_dict(load_file(RESNET.locate()), assign=True)
    return network.eval().requires_grad_(False).to(best_device(), memory_format=torch.channels_last)
