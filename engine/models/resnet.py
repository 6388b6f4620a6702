"""ResNets without a classifier, under torchvision's parameter names, at any width."""

from typing import NamedTuple, Protocol

import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.models.resnet import BasicBlock, Bottleneck


class Architecture(NamedTuple):
    block: type[BasicBlock | Bottleneck]
    depths: tuple[int, int, int, int]
    width: int = 1


ARCHITECTURES = {
    "resnet18": Architecture(BasicBlock, (2, 2, 2, 2)),
    "resnet34": Architecture(BasicBlock, (3, 4, 6, 3)),
    "resnet50": Architecture(Bottleneck, (3, 4, 6, 3)),
    "resnet101": Architecture(Bottleneck, (3, 4, 23, 3)),
    "resnet152": Architecture(Bottleneck, (3, 8, 36, 3)),
    "resnet50x2": Architecture(Bottleneck, (3, 4, 6, 3), width=2),
    "resnet50x4": Architecture(Bottleneck, (3, 4, 6, 3), width=4),
}


class FusedNorm(Protocol):
    """`relu(norm(x) + shortcut_norm(shortcut))` as one operation, max-pooled if `pool`.

    It returns its result twice: for the next convolution, and for the next shortcut.
    """

    def __call__(
        self,
        x: Tensor,
        norm: nn.BatchNorm2d,
        shortcut: Tensor | None = None,
        shortcut_norm: nn.BatchNorm2d | None = None,
        pool: bool = False,
    ) -> tuple[Tensor, Tensor]: ...


class ResNet(nn.Module):
    """Normalised images `[N, 3, H, W]` to pooled features `[N, num_features]`."""

    def __init__(self, arch: str, stem: str = "imagenet") -> None:
        super().__init__()
        block, depths, width = ARCHITECTURES[arch]
        channels, self.pools = 64 * width, stem == "imagenet"
        if self.pools:
            self.conv1 = nn.Conv2d(3, channels, 7, stride=2, padding=3, bias=False)
        else:
            self.conv1 = nn.Conv2d(3, channels, 3, stride=1, padding=1, bias=False)
        self.bn1 = nn.BatchNorm2d(channels)
        self.relu = nn.ReLU(inplace=True)
        self.maxpool = nn.MaxPool2d(3, stride=2, padding=1) if self.pools else nn.Identity()

        stages = []
        for stage, depth in enumerate(depths):
            planes = 64 * width * 2**stage
            stages.append(_make_stage(block, channels, planes, depth, stride=2 if stage else 1))
            channels = planes * block.expansion
        self.layer1, self.layer2, self.layer3, self.layer4 = stages
        self.num_features = channels
        for module in self.modules():
            if isinstance(module, nn.Conv2d):
                nn.init.kaiming_normal_(module.weight, mode="fan_out", nonlinearity="relu")

    def forward(self, images: Tensor) -> Tensor:
        """With torch's own modules: for evaluation, export and the user's code."""
        x = self.maxpool(self.relu(self.bn1(self.conv1(images))))
        feature_map: Tensor = self.layer4(self.layer3(self.layer2(self.layer1(x))))
        return feature_map.mean((2, 3))

    def forward_fused(self, images: Tensor, fused_norm: FusedNorm) -> Tensor:
        """The same network for pretraining, with each BatchNorm and what follows it fused."""
        x, skip = fused_norm(self.conv1(images), self.bn1, pool=self.pools)
        for block in (*self.layer1, *self.layer2, *self.layer3, *self.layer4):
            shortcut, shortcut_norm = skip, None
            if block.downsample is not None:
                projection, shortcut_norm = block.downsample
                shortcut = projection(skip)
            x, _ = fused_norm(block.conv1(x), block.bn1)
            if isinstance(block, Bottleneck):
                x, _ = fused_norm(block.conv2(x), block.bn2)
                x, skip = fused_norm(block.conv3(x), block.bn3, shortcut, shortcut_norm)
            else:
                x, skip = fused_norm(block.conv2(x), block.bn2, shortcut, shortcut_norm)
        return F.adaptive_avg_pool2d(x, 1).flatten(1)


def _make_stage(
    block: type[BasicBlock | Bottleneck], channels: int, planes: int, depth: int, stride: int
) -> nn.Sequential:
    out_channels, downsample = planes * block.expansion, None
    if out_channels != channels:
        projection = nn.Conv2d(channels, out_channels, 1, stride, bias=False)
        downsample = nn.Sequential(projection, nn.BatchNorm2d(out_channels))
    first = block(channels, planes, stride, downsample)
    return nn.Sequential(first, *(block(out_channels, planes) for _ in range(depth - 1)))
