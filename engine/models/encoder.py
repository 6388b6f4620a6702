"""Backbone and projection head, and their training pass with grouped, fused BatchNorm."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from mocofast.engine.config import ModelConfig
from mocofast.engine.models.resnet import Backbone
from mocofast.kernels.batch_norm.layer import Activation, Branch, batch_norm_relu

NormLayer = Callable[..., tuple[Activation, list[Tensor]]]  # As `batch_norm_relu`.


class Encoder(nn.Module):
    def __init__(self, model: ModelConfig, dim: int) -> None:
        super().__init__()
        self.backbone = Backbone(model.arch, model.stem)
        width = self.backbone.num_features
        hidden = [nn.Linear(width, width), nn.ReLU()] if model.head == "mlp" else []
        self.head = nn.Sequential(*hidden, nn.Linear(width, dim))

    def forward(
        self, images: Tensor, group_size: int, norm_layer: NormLayer = batch_norm_relu
    ) -> tuple[Tensor, Tensor]:
        """The head's output, and all BN layers' mean and variance `[2, channels]` over the groups.

        The running statistics are left alone: the step commits them once it knows them finite.
        """
        moments: list[Tensor] = []

        def activate(branch: Branch, **then: Any) -> Activation:
            activation, branch_moments = norm_layer(branch, group_size, **then)
            moments.extend(branch_moments)
            return activation

        backbone = self.backbone
        x = activate(_branch(images, backbone.conv1, backbone.bn1), pool=backbone.pools)
        for stage in range(1, 5):
            for block in getattr(backbone, f"layer{stage}"):
                shortcut = _branch(x.skip, *block.downsample) if block.downsample else x.skip
                *inner, last = _conv_norm_pairs(block)
                for conv, norm in inner:
                    x = activate(_branch(x.main, conv, norm))
                x = activate(_branch(x.main, *last), shortcut=shortcut)
        pooled = nn.functional.adaptive_avg_pool2d(x.main, 1).flatten(1)
        return self.head(pooled), torch.cat(moments, dim=2).mean(0)


def _branch(x: Tensor, conv: nn.Conv2d, norm: nn.BatchNorm2d) -> Branch:
    return Branch(conv(x), norm.weight, norm.bias)


def _conv_norm_pairs(block: nn.Module) -> list[tuple[nn.Conv2d, nn.BatchNorm2d]]:
    numbers = [n for n in (1, 2, 3) if hasattr(block, f"conv{n}")]
    return [(getattr(block, f"conv{n}"), getattr(block, f"bn{n}")) for n in numbers]


class Normalize:
    """uint8 `[N, H, W, 3]` to the network's channels-last input, in one pass."""

    def __init__(
        self,
        mean: tuple[float, ...],
        std: tuple[float, ...],
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        wide = torch.promote_types(dtype, torch.float32)
        centre, spread = torch.tensor([mean, std], dtype=wide, device=device)
        self._scale, self._shift, self._dtype = 1 / (255 * spread), -centre / spread, dtype

    def __call__(self, pixels: Tensor) -> Tensor:
        images = pixels.new_empty(pixels.shape, dtype=self._dtype)
        return torch.addcmul(self._shift, pixels, self._scale, out=images).permute(0, 3, 1, 2)
