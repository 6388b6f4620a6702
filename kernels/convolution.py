"""torch's 2-D convolution, with the weight's gradient computed on a second CUDA stream.

Only the optimizer needs that gradient, so the rest of the backward pass does not wait for it. Code
that reads the gradient must run on that side stream, or join the stream first.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mocofast.kernels.side_stream import SideStream


def weight_gradient(
    grad: Tensor,
    x: Tensor,
    weight: Tensor,
    side_stream: SideStream,
    stride: int = 1,
    padding: int = 0,
) -> Tensor:
    with side_stream.fork(grad, x):
        weight_grad: Tensor = _backward(grad, x, weight, stride, padding, of_input=False)
        # The gradient must have the weight's layout, or autograd would copy it on the main stream.
        return weight_grad.contiguous(memory_format=torch.channels_last)


def conv2d(x: Tensor, weight: Tensor, stride: int, padding: int, side_stream: SideStream) -> Tensor:
    y: Tensor = _Convolution.apply(x, weight, stride, padding, side_stream)
    return y


def _backward(
    grad: Tensor, x: Tensor, weight: Tensor, stride: int, padding: int, of_input: bool
) -> Tensor:
    form = [stride] * 2, [padding] * 2, [1, 1], False, [0, 0], 1
    wanted = [of_input, not of_input, False]
    found: list[Tensor] = torch.ops.aten.convolution_backward(grad, x, weight, None, *form, wanted)
    return found[0 if of_input else 1]


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, stride: int, padding: int, side_stream: SideStream
    ) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.form, ctx.side_stream = (stride, padding), side_stream
        return F.conv2d(x, weight, None, stride, padding)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        stride, padding = ctx.form
        x_grad = _backward(grad, x, weight, stride, padding, of_input=True)
        # The weight's gradient starts after the input's, so that it overlaps BatchNorm's backward
        # passes, which leave the tensor cores idle.
        weight_grad = weight_gradient(grad, x, weight, ctx.side_stream, stride, padding)
        return x_grad, weight_grad, None, None, None
