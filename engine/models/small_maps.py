"""Convolutions on the maps of 2 x 2 pixels or fewer that small images shrink to.

There, most taps of a 3 x 3 kernel fall on padding, and each output pixel sees every input pixel.
So the layer is one matrix product, which a CPU computes many times faster, above all backward.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def convolve(x: Tensor, conv: nn.Conv2d) -> Tensor:
    """`conv(x)`, for a ResNet's convolutions: no bias, and a 3 x 3 kernel is padded by 1."""
    images, _, height, width = x.shape
    if x.is_cuda or conv.kernel_size != (3, 3) or max(height, width) > 2:
        return conv(x)  # type: ignore[no-any-return]
    rows, columns = range(0, height, conv.stride[0]), range(0, width, conv.stride[1])
    taps = conv.weight.permute(0, 2, 3, 1)  # [out, 3, 3, in]
    # The kernel's centre lies on the output pixel. These are the taps that then meet the map.
    on_the_map = [
        taps[:, 1 - row : 1 - row + height, 1 - column : 1 - column + width].flatten(1)
        for row in rows
        for column in columns
    ]
    y = F.linear(x.permute(0, 2, 3, 1).flatten(1), torch.cat(on_the_map))
    return y.view(images, len(rows), len(columns), -1).permute(0, 3, 1, 2)
