"""The layer that ends a ResNet bottleneck, with each BatchNorm folded into its 1 x 1 convolution.

It also computes the first convolution of the next block:

    y = relu(bn(conv3(a)) + shortcut)      the shortcut is a tensor, or bn(projection(x))
    following = next block's conv1(y)

That next convolution is included to speed up the backward pass. Its input's gradient is one of the
two that reach `y`, so one kernel computes it, adds the other, and applies the ReLU's mask.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mocofast.kernels.convolution import weight_gradient
from mocofast.kernels.fold import algebra
from mocofast.kernels.fold.algebra import Gradients, Output, Statistics, Sums, Term
from mocofast.kernels.fold.block_output import block_output
from mocofast.kernels.fold.gradients import gradients
from mocofast.kernels.fold.multiply import multiply, output_gradient
from mocofast.kernels.fold.outer_products import outer_products
from mocofast.kernels.fold.statistics import statistics
from mocofast.kernels.side_stream import IN_TURN, SideStream


class ConvBranch(NamedTuple):
    """A 1 x 1 convolution's input, weight and stride, with its BatchNorm's gamma and beta."""

    x: Tensor  # [n, K, H, W]
    weight: Tensor  # [N, K, 1, 1], in the dtype of `x`
    gamma: Tensor
    beta: Tensor
    stride: int = 1


class Folded(NamedTuple):
    """The results of `folded_block_end`: a bottleneck's output, and the next convolution's."""

    y: Tensor  # The block's output, or with `halve` only every second pixel in each direction.
    following: Tensor | None  # The next convolution's output.
    # Partial sums of `following` and its squares, which `batch_norm_relu` takes as `known_sums`.
    following_sums: Tensor | None
    moments: list[Tensor]  # The mean and unbiased variance `[groups, 2, N]` of each branch.


class _Operations(NamedTuple):
    outer_products: Callable[..., Sums]
    statistics: Callable[..., Statistics]
    block_output: Callable[..., Output]
    output_gradient: Callable[..., tuple[Tensor, Tensor]]
    gradients: Callable[..., Gradients]
    multiply: Callable[..., Tensor]


_IN_TORCH = _Operations._make(getattr(algebra, name) for name in _Operations._fields)
_IN_TRITON = _Operations(
    outer_products, statistics, block_output, output_gradient, gradients, multiply
)


class _Setting(NamedTuple):
    operations: _Operations
    groups: int
    halve: bool
    training: bool
    side_stream: SideStream


def folded_block_end(
    branch: ConvBranch,
    group_size: int,
    shortcut: ConvBranch | Tensor,
    next_weight: Tensor | None,
    *,
    in_triton: bool,
    halve: bool = False,
    side_stream: SideStream = IN_TURN,
) -> Folded:
    """Compute the end of a ResNet bottleneck, with each BatchNorm folded into its convolution.

    The result holds y = relu(bn(conv(branch.x)) + shortcut) and, given `next_weight`, the next
    block's first 1 x 1 convolution of y. Statistics are taken over each BN group of `group_size`
    consecutive samples.

    If the next block has a stride of 2, its shortcut reads only every second pixel of y. With
    `halve`, only those pixels are returned. `next_weight`'s gradient is computed on `side_stream`.
    """
    identity, inputs = None, [*_strided(branch)]
    if isinstance(shortcut, ConvBranch):
        inputs += _strided(shortcut)
    else:
        identity = shortcut
    operations, groups = _IN_TRITON if in_triton else _IN_TORCH, len(branch.x) // group_size
    setting = _Setting(operations, groups, halve, torch.is_grad_enabled(), side_stream)
    # Autocast would round the small matrices to 16 bits.
    with torch.autocast("cuda" if branch.x.is_cuda else "cpu", enabled=False):
        y, following, sums, *moments = _Fold.apply(setting, next_weight, identity, *inputs)
    return Folded(y, following, sums, moments)


def _strided(branch: ConvBranch) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return a branch's x, weight, gamma and beta, in a form that needs no stride.

    `x` is subsampled by the branch's stride, and the 1 x 1 weight is flattened to a matrix.
    """
    x = branch.x if branch.stride == 1 else _Subsample.apply(branch.x, branch.stride)
    return x, branch.weight.flatten(1), branch.gamma, branch.beta


class _Subsample(torch.autograd.Function):
    """An autograd function for `x[:, :, ::stride, ::stride]` whose gradient is channels-last.

    Autograd's own gradient for that slice does not have the channels-last layout.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, stride: int) -> Tensor:
        ctx.shape, ctx.stride = x.shape, stride
        return x[:, :, ::stride, ::stride].clone(memory_format=torch.channels_last)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        samples, channels, height, width = ctx.shape
        x_grad = grad.new_zeros(samples, height, width, channels).permute(0, 3, 1, 2)
        x_grad[:, :, :: ctx.stride, :: ctx.stride] = grad
        return x_grad, None


def _as_rows(x: Tensor, groups: int) -> Tensor:
    """Reshape `[n, C, H, W]` to `[groups, rows, C]`, with one row for each pixel of a BN group.

    A channels-last tensor already has that layout, so it is not copied.
    """
    return x.permute(0, 2, 3, 1).contiguous().view(groups, -1, x.shape[1])


def _as_images(rows: Tensor, size: tuple[int, ...]) -> Tensor:
    # `_unsafe_view` hides the view from autograd, which would otherwise forbid a later layer to
    # work in place.
    images: Tensor = torch.ops.aten._unsafe_view(rows, (-1, *size, rows.shape[2]))
    return images.permute(0, 3, 1, 2)


def _in_parts(values: Any, length: int) -> list[Any]:
    return [values[start : start + length] for start in range(0, len(values), length)]


class _Fold(torch.autograd.Function):
    """The autograd function for a bottleneck's end, with BatchNorm folded into the convolution.

    `inputs` are the main branch's x, weight, gamma and beta, followed by the same four for the
    projection shortcut if there is one.
    """

    @staticmethod
    def forward(
        ctx: Any,
        setting: _Setting,
        next_weight: Tensor | None,
        identity: Tensor | None,
        *inputs: Tensor,
    ) -> tuple[Tensor | None, ...]:
        operations, size = setting.operations, tuple(inputs[0].shape[2:])
        terms, moments, for_backward = [], [], []
        for x, weight, gamma, beta in _in_parts(inputs, 4):
            a = _as_rows(x, setting.groups)
            of_a = operations.outer_products(a)
            found = operations.statistics(of_a, a.shape[1], weight, gamma, beta)
            terms.append(Term(a, weight.T, found.affine))
            moments.append(found.moments)
            for_backward += [a, weight, *found]
        y, skip, gate, following, sums = operations.block_output(
            terms,
            None if identity is None else _as_rows(identity, setting.groups),
            None if next_weight is None else next_weight.flatten(1),
            size if setting.halve else None,
            setting.training,
        )
        skip = _as_images(skip, tuple((side + 1) // 2 for side in size) if setting.halve else size)
        if setting.training:
            assert y is not None
            ctx.setting, ctx.has_identity = setting, identity is not None
            ctx.set_materialize_grads(False)
            ctx.mark_non_differentiable(*moments, *([] if sums is None else [sums]))
            y = _as_images(y, size) if setting.halve else skip
            ctx.save_for_backward(gate, y, next_weight, *for_backward)
        return skip, None if following is None else _as_images(following, size), sums, *moments

    @staticmethod
    def backward(
        ctx: Any, skip_grad: Tensor, following_grad: Tensor | None, *_: None
    ) -> tuple[Tensor | None, ...]:
        gate, y, next_weight, *branches = ctx.saved_tensors
        setting, size = ctx.setting, tuple(y.shape[2:])
        operations, of_following, next_weight_grad = setting.operations, None, None
        if following_grad is not None:
            of_following = Term(_as_rows(following_grad, setting.groups), next_weight.flatten(1))
        g, beta_parts = operations.output_gradient(
            of_following, _as_rows(skip_grad, setting.groups), gate, size if setting.halve else None
        )
        if following_grad is not None:
            # This gradient has nothing to be fused with, so torch computes it. It starts here so
            # that it overlaps the small kernels below, which do not fill the GPU.
            next_weight_grad = weight_gradient(following_grad, y, next_weight, setting.side_stream)

        input_grads = []
        for a, weight, *forward in _in_parts(branches, 2 + len(Statistics._fields)):
            of_g = operations.outer_products(g, a)
            found = operations.gradients(of_g, beta_parts, a.shape[1], weight, Statistics(*forward))
            terms = [Term(a, found.times_a, found.affine), Term(g, found.times_g)]
            da = _as_images(operations.multiply(terms), size)
            input_grads += [da, found.weight, found.gamma, found.beta]
        identity_grad = _as_images(g, size) if ctx.has_identity else None
        return None, next_weight_grad, identity_grad, *input_grads
