"""ResNets without a classifier, under torchvision's parameter names, at any width."""

from typing import NamedTuple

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


class Backbone(nn.Module):
    """Normalised images `[N, 3, H, W]` to pooled features `[N, num_features]`."""

    def __init__(self, arch: str, stem: str = "imagenet") -> None:
        super().__init__()
        block, depths, width = ARCHITECTURES[arch]
        channels, self.pools = 64 * width, stem == "imagenet"
        kernel, stride = (7, 2) if self.pools else (3, 1)
        self.conv1 = nn.Conv2d(3, channels, kernel, stride, padding=kernel // 2, bias=False)
        self.bn1 = nn.BatchNorm2d(channels)
        self.relu = nn.ReLU(inplace=True)
        self.maxpool = nn.MaxPool2d(3, stride=2, padding=1) if self.pools else nn.Identity()
        for stage, depth in enumerate(depths):
            planes, stride = 64 * width * 2**stage, 2 if stage else 1
            out, downsample = planes * block.expansion, None
            if out != channels:
                projection = nn.Conv2d(channels, out, 1, stride, bias=False)
                downsample = nn.Sequential(projection, nn.BatchNorm2d(out))
            blocks = [block(channels, planes, stride, downsample)]
            blocks += [block(out, planes) for _ in range(depth - 1)]
            self.add_module(f"layer{stage + 1}", nn.Sequential(*blocks))
            channels = out
        self.num_features = channels
        for module in self.modules():
            if isinstance(module, nn.Conv2d):
                nn.init.kaiming_normal_(module.weight, mode="fan_out", nonlinearity="relu")

    def forward(self, images: Tensor) -> Tensor:
        for layer in self.children():
            images = layer(images)
        return images.mean((2, 3))
