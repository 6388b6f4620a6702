"""Computing certain convolutions as one matrix product, which is faster on a CPU.

The gain is largest in the backward pass.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch._subclasses.fake_tensor import is_fake

_LEAST_CHANNELS = 256  # With fewer, oneDNN's 1 x 1 convolution is at least as fast.


def convolve(x: Tensor, conv: nn.Conv2d) -> Tensor:
    """Return `conv(x)`, computed as a matrix product where that is faster on a CPU.

    `conv` must be like a ResNet's convolutions: it has no bias, and a 3 x 3 kernel is padded by 1.
    """
    on_cpu = x.is_cpu and not is_fake(x)  # The audit's fake tensors stand for a GPU's.
    if on_cpu and conv.kernel_size == (3, 3) and max(x.shape[2:]) <= 2:
        return _on_a_small_map(x, conv)
    # In fp32, torch multiplies with MKL, which on AMD's cores can be half as fast as oneDNN.
    is_wide_bf16 = x.dtype == torch.bfloat16 and conv.in_channels >= _LEAST_CHANNELS
    if on_cpu and conv.kernel_size == (1, 1) and is_wide_bf16:
        return _pixel_by_pixel(x, conv)
    return conv(x)  # type: ignore[no-any-return]


def _pixel_by_pixel(x: Tensor, conv: nn.Conv2d) -> Tensor:
    pixels = x.permute(0, 2, 3, 1)[:, :: conv.stride[0], :: conv.stride[1]].contiguous()
    return F.linear(pixels, conv.weight.flatten(1)).permute(0, 3, 1, 2)


def _on_a_small_map(x: Tensor, conv: nn.Conv2d) -> Tensor:
    """Compute a 3 x 3 convolution of a feature map of at most 2 x 2 pixels as one matrix product.

    On so small a map, each output sees every input, and most of the kernel falls on padding.
    """
    images, _, height, width = x.shape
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
