"""The end of a bottleneck with its BatchNorms folded, and the start of the next block.

    y = relu(bn(conv3(a)) + shortcut)      the shortcut is a tensor, or bn(projection(x))
    following = next block's conv1(y)

That next convolution belongs here for the backward pass's sake. Its input's gradient is one of
the two that reach `y`, so one kernel computes it, adds the other, and goes back through the ReLU.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.grad import conv2d_weight

from mocofast.kernels.fold import algebra
from mocofast.kernels.fold.algebra import Gradients, Product, Statistics, Term
from mocofast.kernels.fold.gradients import gradients
from mocofast.kernels.fold.multiply import multiply
from mocofast.kernels.fold.outer_products import outer_products
from mocofast.kernels.fold.statistics import statistics
from mocofast.kernels.fold.tiles import DEFAULT_TILES


class ConvBranch(NamedTuple):
    """A 1 x 1 convolution's input and weight, with the scale and shift of its BatchNorm."""

    x: Tensor  # [n, K, H, W]
    weight: Tensor  # [N, K, 1, 1], in the dtype of `x`
    gamma: Tensor
    beta: Tensor
    stride: int = 1


class Folded(NamedTuple):
    y: Tensor
    following: Tensor | None  # The next convolution's output.
    following_sums: Tensor | None  # Its `known_sums`, for `batch_norm_relu`.
    moments: list[Tensor]  # The mean and unbiased variance `[groups, 2, N]` of each branch.


class _Operations(NamedTuple):
    outer_products: Callable[..., tuple[Tensor, Tensor]]
    statistics: Callable[..., Statistics]
    gradients: Callable[..., Gradients]
    multiply: Callable[..., Product]


_IN_TORCH = _Operations(
    algebra.outer_products, algebra.statistics, algebra.gradients, algebra.multiply
)


def folded_block_end(
    branch: ConvBranch,
    group_size: int,
    shortcut: ConvBranch | Tensor,
    next_weight: Tensor | None,
    *,
    in_triton: bool,
    tiles: str = DEFAULT_TILES,
) -> Folded:
    """Statistics are taken over each `group_size` consecutive samples."""
    operations = _IN_TORCH
    if in_triton:
        operations = _Operations(
            outer_products, statistics, gradients, partial(multiply, tiles=tiles)
        )
    identity, inputs = None, [*_strided(branch)]
    if isinstance(shortcut, ConvBranch):
        inputs += _strided(shortcut)
    else:
        identity = shortcut
    groups = len(branch.x) // group_size
    # Autocast would round the small matrices to 16 bits.
    with torch.autocast("cuda" if branch.x.is_cuda else "cpu", enabled=False):
        y, following, sums, *moments = _Fold.apply(
            operations, groups, torch.is_grad_enabled(), next_weight, identity, *inputs
        )
    return Folded(y, following, sums, moments)


def _strided(branch: ConvBranch) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The same branch with a stride of 1, and its weight as a matrix."""
    x = branch.x if branch.stride == 1 else _Subsample.apply(branch.x, branch.stride)
    return x, branch.weight.flatten(1), branch.gamma, branch.beta


class _Subsample(torch.autograd.Function):
    """`x[:, :, ::stride, ::stride]`. Autograd's own gradient for it is not channels-last."""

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
    """`[n, C, H, W]` to `[groups, rows, C]`, which channels-last memory already is."""
    return x.permute(0, 2, 3, 1).contiguous().view(groups, -1, x.shape[1])


def _as_images(rows: Tensor, size: torch.Size) -> Tensor:
    # Not a view to autograd, which would forbid a later layer to work in place.
    images: Tensor = torch.ops.aten._unsafe_view(rows, (-1, *size, rows.shape[2]))
    return images.permute(0, 3, 1, 2)


def _in_parts(values: Any, length: int) -> list[Any]:
    return [values[start : start + length] for start in range(0, len(values), length)]


class _Fold(torch.autograd.Function):
    """`inputs` are x, weight, gamma and beta: of the main branch, and then of any projection."""

    @staticmethod
    def forward(
        ctx: Any,
        operations: _Operations,
        groups: int,
        training: bool,
        next_weight: Tensor | None,
        identity: Tensor | None,
        *inputs: Tensor,
    ) -> tuple[Tensor | None, ...]:
        size = inputs[0].shape[2:]
        terms, moments, for_backward = [], [], []
        for x, weight, gamma, beta in _in_parts(inputs, 4):
            a = _as_rows(x, groups)
            aa, a_sum = operations.outer_products(a)
            found = operations.statistics(aa, a_sum, a.shape[1], weight, gamma, beta)
            terms.append(Term(a, weight.T, found.affine))
            moments.append(found.moments)
            for_backward += [a, weight, *found]
        addend = None if identity is None else _as_rows(identity, groups)
        y_rows, gate, *_ = operations.multiply(terms, addend, relu=True, keep_gate=training)
        y = _as_images(y_rows, size)

        following = sums = None
        if next_weight is not None:
            term = Term(y_rows, next_weight.flatten(1).T)
            following_rows, *_, sums = operations.multiply([term], keep_moment_sums=True)
            following = _as_images(following_rows, size)
        if training:
            ctx.operations, ctx.groups, ctx.has_identity = operations, groups, identity is not None
            ctx.set_materialize_grads(False)
            ctx.mark_non_differentiable(*moments, *([] if sums is None else [sums]))
            ctx.save_for_backward(gate, y, next_weight, *for_backward)
        return y, following, sums, *moments

    @staticmethod
    def backward(
        ctx: Any, y_grad: Tensor | None, following_grad: Tensor | None, *_: None
    ) -> tuple[Tensor | None, ...]:
        gate, y, next_weight, *branches = ctx.saved_tensors
        operations, size = ctx.operations, y.shape[2:]
        terms, next_weight_grad = [], None
        if following_grad is not None:
            terms = [Term(_as_rows(following_grad, ctx.groups), next_weight.flatten(1))]
            next_weight_grad = _weight_grad(following_grad, y, next_weight)
        addend = None if y_grad is None else _as_rows(y_grad, ctx.groups)
        g, _, g_sums, _ = operations.multiply(terms, addend, gate=gate)
        beta_grad = g_sums.sum((0, 1))  # The algebra below needs the sums of g as it was rounded.

        input_grads = []
        for a, weight, *forward in _in_parts(branches, 2 + len(Statistics._fields)):
            ga, dbeta = operations.outer_products(g, a)
            found = operations.gradients(ga, dbeta, a.shape[1], weight, Statistics(*forward))
            da = operations.multiply([Term(g, found.of_g), Term(a, found.of_a, found.affine)])
            weight_grad = found.weight.sum(0).to(weight.dtype)
            input_grads += [
                _as_images(da.values, size),
                weight_grad,
                found.gamma.sum(0),
                beta_grad,
            ]
        identity_grad = _as_images(g, size) if ctx.has_identity else None
        return None, None, None, next_weight_grad, identity_grad, *input_grads


def _weight_grad(grad: Tensor, x: Tensor, weight: Tensor) -> Tensor:
    """Of a 1 x 1 convolution. There is nothing to fuse here, so the library computes it."""
    weight_grad: Tensor = conv2d_weight(x, weight.shape, grad)
    return weight_grad
