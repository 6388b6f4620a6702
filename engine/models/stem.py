"""A ResNet's first convolution, with input layouts that suit tensor cores better than 3 channels.

    layout        input                                             convolution
    plain         3 channels                                        7 x 7, stride 2
    padded        with a fourth channel of zeros                    7 x 7, stride 2
    unshuffled    padded, and 2 x 2 pixels become 16 channels       4 x 4, stride 1

All three compute the same result from the same weights. The last two are only for RGB images.
"""

from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

StemLayout = Literal["plain", "padded", "unshuffled"]


def new_input(pixels: Tensor, layout: StemLayout, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Allocate the network's input `[N, H, W, C]` in `layout`, for `pixels` `[N, H, W, 3]`.

    Return the input, and the view of it into which the caller must write the pixels.
    """
    samples, height, width, _ = pixels.shape
    if layout == "plain":
        images = pixels.new_empty(pixels.shape, dtype=dtype)
        return images, images
    if layout == "padded":
        images = pixels.new_zeros((samples, height, width, 4), dtype=dtype)
        return images, images[..., :3]
    # The buffer includes the convolution's own padding: four pixels before, and two after.
    cells = pixels.new_zeros((samples, height // 2 + 3, width // 2 + 3, 2, 2, 4), dtype=dtype)
    return cells.flatten(3), cells[:, 2:-1, 2:-1, :, :, :3].transpose(2, 3)


def convolve_stem(images: Tensor, conv: nn.Conv2d) -> Tensor:
    """Return `conv(images)` for images in any `StemLayout`, which their channel count reveals."""
    if images.shape[1] == conv.in_channels:
        return conv(images)  # type: ignore[no-any-return]
    taps = conv.weight.permute(0, 2, 3, 1)  # [out, 7, 7, 3]
    if images.shape[1] == 4:
        weight = F.pad(taps, (0, 1)).permute(0, 3, 1, 2)
        return F.conv2d(images, weight, None, conv.stride, conv.padding)
    # A row and a column of zeros in front make the kernel 8 x 8, which is 4 x 4 cells.
    cells = F.pad(taps, (0, 1, 1, 0, 1, 0)).reshape(-1, 4, 2, 4, 2, 4).transpose(2, 3).flatten(3)
    return F.conv2d(images, cells.permute(0, 3, 1, 2))
