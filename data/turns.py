"""Vertical flips and quarter turns. Views are square, so these only reorder their pixels."""

import torch
from torch import Tensor


def turn(views: Tensor, flags: Tensor) -> Tensor:
    """On `[images, views, size, size, C]`. `flags` has three for each view, in the order below."""
    flips_rows, flips_columns, transposes = flags[..., None, None, None].unbind(2)
    views = torch.where(flips_rows, views.flip(2), views)
    views = torch.where(flips_columns, views.flip(3), views)
    return torch.where(transposes, views.transpose(2, 3), views).contiguous()
