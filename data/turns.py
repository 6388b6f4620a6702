"""Vertical flips and 90-degree rotations. Views are square, so these only reorder their pixels."""

import torch
from torch import Tensor


def turn(views: Tensor, flags: Tensor) -> Tensor:
    """Flip and transpose each view in `[images, views, size, size, C]` as its `flags` say.

    `flags` is boolean `[images, views, 3]`: flip vertically, flip horizontally, and transpose,
    applied in that order. Together they can express any rotation by a multiple of 90 degrees.
    """
    flips_rows, flips_columns, transposes = flags[..., None, None, None].unbind(2)
    views = torch.where(flips_rows, views.flip(2), views)
    views = torch.where(flips_columns, views.flip(3), views)
    return torch.where(transposes, views.transpose(2, 3), views).contiguous()
