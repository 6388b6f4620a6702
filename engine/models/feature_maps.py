"""Getting a backbone's spatial feature maps, which segmentation and dense distillation need.

A convolutional network gives the outputs of its last three stages, from fine to coarse. A ViT gives
one map, which holds its final patch tokens. Every map is `[N, channels, rows, columns]`.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mocofast.base.errors import UsageError
from mocofast.engine.models.fixed_input import outputs_agree

STAGES = 3


def features_and_maps(backbone: Any, images: Tensor) -> tuple[Tensor, list[Tensor]]:
    """Return the pooled features and the feature maps, from one pass."""
    if hasattr(backbone, "forward_maps"):
        features, maps = backbone.forward_maps(images)
        return features, list(maps)
    count = min(STAGES, len({stage["reduction"] for stage in backbone.feature_info}))
    last, maps = backbone.forward_intermediates(images, indices=count, norm=True)
    return backbone.forward_head(last), maps


def map_widths(backbone: nn.Module, name: str, channels: int, size: int) -> list[int]:
    """Return the number of channels of each feature map. Refuse a backbone that gives no maps."""
    if not any(hasattr(backbone, each) for each in ("forward_maps", "forward_intermediates")):
        raise UsageError(
            f"{name} gives no feature maps. Use another network, or give yours a method "
            "`forward_maps(images)` that returns the features and a list of maps [N, C, H, W]."
        )
    images, was_training = torch.ones(1, channels, size, size), backbone.training
    try:
        with torch.no_grad():
            features, maps = features_and_maps(backbone.eval(), images.clone())
            are_its_features = outputs_agree(backbone(images), features)
    except Exception as error:  # The user's code may raise anything.
        raise UsageError(
            f"{name} fails to give its feature maps at {size} px: {type(error).__name__}: {error}"
        ) from error
    finally:
        backbone.train(was_training)
    if not (maps and all(isinstance(each, Tensor) and each.ndim == 4 for each in maps)):
        raise UsageError(f"The feature maps of {name} must be a list of tensors [N, C, H, W].")
    if not are_its_features:
        raise UsageError(f"{name} gives other features along with its maps than it does alone.")
    return [each.shape[1] for each in maps]


def on_one_grid(maps: Sequence[Tensor], grid: Sequence[int]) -> Tensor:
    """Resize the maps to `grid`, and join them into `[N, rows, columns, all their channels]`."""
    resized = (F.interpolate(each, tuple(grid), mode="bilinear") for each in maps)
    return torch.cat([each.permute(0, 2, 3, 1) for each in resized], dim=3)
