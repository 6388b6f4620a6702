"""A standalone `resnet8` that needs only torch and torchvision. Copy it into your own code.

    mocofast export runs/mine --format state_dict --out resnet8.pt
    backbone = resnet8("resnet8.pt")

The backbone maps normalised images to 128 features. `export` prints the mean and std to use.
"""

from collections import OrderedDict

import torch
from torch import nn
from torchvision.models.resnet import BasicBlock


def resnet8(file: str) -> nn.Module:
    weights = torch.load(file, weights_only=True)
    _, channels, kernel, _ = weights["conv1.weight"].shape  # The `cifar` stem is 3 x 3.
    layers: OrderedDict[str, nn.Module] = OrderedDict(
        conv1=nn.Conv2d(channels, 32, kernel, stride=2, padding=kernel // 2, bias=False),
        bn1=nn.BatchNorm2d(32),
        relu=nn.ReLU(),
        maxpool=nn.MaxPool2d(3, stride=2, padding=1) if kernel == 7 else nn.Identity(),
        layer1=nn.Sequential(BasicBlock(32, 32)),
    )
    for name, width in ("layer2", 64), ("layer3", 128):
        projection = nn.Conv2d(width // 2, width, 1, stride=2, bias=False)
        shortcut = nn.Sequential(projection, nn.BatchNorm2d(width))
        layers[name] = nn.Sequential(BasicBlock(width // 2, width, 2, shortcut))
    layers.update(pool=nn.AdaptiveAvgPool2d(1), flatten=nn.Flatten())
    backbone = nn.Sequential(layers)
    backbone.load_state_dict(weights)
    return backbone.eval()
