"""torchvision's ResNets in the size that ours have at the moment, so that they stay oracles."""

import torchvision
from torch import nn
from torchvision.models.resnet import BasicBlock, Bottleneck

from mocofast.engine.models.resnet import ARCHITECTURES

_get_model = torchvision.models.get_model


def get_model(name, **options):
    if name == "resnet50":
        return torchvision.models.ResNet(Bottleneck, ARCHITECTURES[name].depths, **options)
    _, depths, width, _ = ARCHITECTURES["resnet18"]
    if name != "resnet18" or width == 1:
        return _get_model(name, **options)
    model = torchvision.models.ResNet(BasicBlock, [1, 1, 1, 1], **options)
    model.inplanes = channels = int(64 * width)
    model.conv1, model.bn1 = (
        nn.Conv2d(3, channels, 7, 2, 3, bias=False),
        model._norm_layer(channels),
    )
    for stage, depth in enumerate(depths):
        layer = model._make_layer(BasicBlock, channels << stage, depth, stride=2 if stage else 1)
        setattr(model, f"layer{stage + 1}", layer)
    model.fc = nn.Linear(8 * channels, 1000)
    return model


def follow_ours():
    torchvision.models.get_model = get_model
