"""The first convolution, on inputs that suit tensor cores better than three channels do.

    plain         3 channels                                        7 x 7, stride 2
    padded        a fourth channel of zeros                         the same
    unshuffled    that, with 2 x 2 pixels as one of 16 channels     4 x 4, stride 1

All three compute the same sums from the same parameter. Only RGB has the last two.
"""

from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

StemLayout = Literal["plain", "padded", "unshuffled"]


def new_input(pixels: Tensor, layout: StemLayout, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """An input `[N, H, W, C]` for pixels `[N, H, W, 3]`, and the view of it that they belong in."""
    samples, height, width, _ = pixels.shape
    if layout == "plain":
        images = pixels.new_empty(pixels.shape, dtype=dtype)
        return images, images
    if layout == "padded":
        images = pixels.new_zeros((samples, height, width, 4), dtype=dtype)
        return images, images[..., :3]
    # With the convolution's own padding: four pixels before, and two after.
    cells = pixels.new_zeros((samples, height // 2 + 3, width // 2 + 3, 2, 2, 4), dtype=dtype)
    return cells.flatten(3), cells[:, 2:-1, 2:-1, :, :, :3].transpose(2, 3)


def convolve_stem(images: Tensor, conv: nn.Conv2d) -> Tensor:
    """`conv(images)`. Their channels tell their layout."""
    if images.shape[1] == conv.in_channels:
        return conv(images)  # type: ignore[no-any-return]
    taps = conv.weight.permute(0, 2, 3, 1)  # [out, 7, 7, 3]
    if images.shape[1] == 4:
        weight = F.pad(taps, (0, 1)).permute(0, 3, 1, 2)
        return F.conv2d(images, weight, None, conv.stride, conv.padding)
    # A row and a column of zeros in front make the kernel 8 x 8, which is 4 x 4 cells.
    cells = F.pad(taps, (0, 1, 1, 0, 1, 0)).reshape(-1, 4, 2, 4, 2, 4).transpose(2, 3).flatten(3)
    return F.conv2d(images, cells.permute(0, 3, 1, 2))
