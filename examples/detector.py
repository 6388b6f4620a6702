"""Train a torchvision Faster R-CNN for a few steps on an exported backbone.

    mocofast export runs/a --format torchvision --out backbone.pt
    python examples/detector.py backbone.pt resnet50

The images are generated squares. Put your own loader in the place of `random_scene`.
"""

import sys

import torch
import torchvision
from torch import Tensor, nn
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.backbone_utils import BackboneWithFPN


def build_detector(weights: str, arch: str) -> nn.Module:
    # The BatchNorm layers are ordinary ones that train, since frozen BatchNorm makes training
    # diverge on MoCo's features. With several GPUs, also call
    # nn.SyncBatchNorm.convert_sync_batchnorm.
    resnet = torchvision.models.get_model(arch)
    width, resnet.fc = resnet.fc.in_features, nn.Identity()
    resnet.load_state_dict(torch.load(weights, weights_only=True))
    layers = {f"layer{stage + 1}": str(stage) for stage in range(4)}
    pyramid = BackboneWithFPN(resnet, layers, [width // 8, width // 4, width // 2, width], 256)
    detector: nn.Module = FasterRCNN(
        pyramid, num_classes=2, min_size=96, max_size=96, box_batch_size_per_image=32
    )
    return detector


def random_scene() -> tuple[Tensor, dict[str, Tensor]]:
    image, (left, top) = torch.rand(3, 96, 96) / 4, torch.randint(64, (2,)).tolist()
    image[:, top : top + 32, left : left + 32] = 1
    box = torch.tensor([[left, top, left + 32.0, top + 32.0]])
    return image, {"boxes": box, "labels": torch.tensor([1])}


def train(detector: nn.Module, steps: int = 8) -> list[float]:
    optimizer = torch.optim.SGD(detector.parameters(), lr=0.005, momentum=0.9)
    losses = []
    for _ in range(steps):
        images, targets = zip(*(random_scene() for _ in range(2)), strict=True)
        loss = sum(detector(list(images), list(targets)).values())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


if __name__ == "__main__":
    torch.manual_seed(0)
    for step, value in enumerate(train(build_detector(*sys.argv[1:3])), start=1):
        print(f"step {step}: loss {value:.3f}")
