"""The LARS optimizer, as MoCo v3 uses it, in two passes: each tensor's norms, then the update.

For a parameter tensor p of more than one dimension, with gradient g:

    d = g + weight_decay * p
    velocity = momentum * velocity + d * 0.001 |p| / |d|      the factor is 1 if a norm is 0

Other tensors, such as biases, use d = g and a factor of 1.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from mocofast.kernels.launch import launch, operator, tile
from mocofast.kernels.optim.buffers import (
    RATES,
    WRITTEN,
    Buffers,
    Rule,
    Scalars,
    follow_weights_,
    store_and_follow,
)
from mocofast.kernels.optim.rows import ROW, locate, tiling

TRUST = 0.001
_TRUST = tl.constexpr(TRUST)


class LarsState(NamedTuple):
    velocity: Tensor
    owners: Tensor  # [rows]: the index of the parameter tensor that each row belongs to
    bounds: Tensor  # [tensors + 1]: the row at which each tensor begins
    is_adapted: Tensor  # [tensors]: whether each gets weight decay and the LARS factor

    @classmethod
    def for_shapes(cls, velocity: Tensor, shapes: Sequence[torch.Size]) -> "LarsState":
        rows = [triton.cdiv(shape.numel(), ROW) for shape in shapes]
        owners = torch.cat([torch.full((n,), t, dtype=torch.int32) for t, n in enumerate(rows)])
        bounds = torch.tensor(list(accumulate(rows, initial=0)), dtype=torch.int32)
        is_adapted = torch.tensor([len(shape) > 1 for shape in shapes])
        return cls(velocity, *(table.to(velocity.device) for table in (owners, bounds, is_adapted)))


def lars_reference_(buffers: Buffers, scalars: Scalars, state: LarsState, rule: Rule) -> None:
    weights, velocity = buffers.weights.view(-1, ROW), state.velocity.view(-1, ROW)

    def norm_of_each_tensor(rows: Tensor) -> Tensor:
        squares = rows.new_zeros(len(state.is_adapted), dtype=torch.float64)
        return squares.index_add_(0, state.owners, rows.square().sum(1).double()).sqrt()

    decayed = weights * state.is_adapted[state.owners, None]
    direction = buffers.grad.view(-1, ROW) / scalars.loss_scale + rule.weight_decay * decayed
    weight_norms, direction_norms = map(norm_of_each_tensor, (weights, direction))
    is_scaled = state.is_adapted & (weight_norms > 0) & (direction_norms > 0)
    factors = torch.where(is_scaled, TRUST * weight_norms / direction_norms, 1).to(weights.dtype)
    moved = rule.momentum * velocity + direction * factors[state.owners, None]
    torch.where(scalars.finite, moved, velocity, out=velocity)
    weights.addcmul_(velocity, scalars.finite * scalars.lr, value=-1)
    follow_weights_(buffers, scalars)


def lars_step_(buffers: Buffers, scalars: Scalars, state: LarsState, rule: Rule) -> None:
    inputs = buffers.weights, buffers.grad, scalars.loss_scale
    coefficients = _lars_coefficients(*inputs, state.bounds, state.is_adapted, rule.weight_decay)
    _lars_step(*buffers, *scalars, state.velocity, state.owners, coefficients, rule.momentum)


@triton.jit(do_not_specialize=["rows"])
def lars_squares_kernel(
    weights_ptr: tl.tensor,
    grad_ptr: tl.tensor,
    loss_scale_ptr: tl.tensor,
    squares_ptr: tl.tensor,
    rows: tl.tensor,
    weight_decay: tl.tensor,
    ROWS: tl.constexpr,
) -> None:
    """Write two sums of squares for each row of the flat buffers, from which LARS gets its norms.

    `squares[row]` is sum(p^2) and sum(d^2), where p is the weights and
    d = grad / loss_scale + weight_decay * p.
    """
    row, at, inside = locate(rows, ROWS)
    weights = tl.load(weights_ptr + at, mask=inside, other=0.0)
    grad = tl.load(grad_ptr + at, mask=inside, other=0.0) * (1.0 / tl.load(loss_scale_ptr))
    direction = grad + weight_decay * weights
    tl.store(squares_ptr + 2 * row, tl.sum(weights * weights, 1), mask=row < rows)
    tl.store(squares_ptr + 2 * row + 1, tl.sum(direction * direction, 1), mask=row < rows)


@triton.jit
def lars_coefficients_kernel(
    squares_ptr: tl.tensor,
    bounds_ptr: tl.tensor,
    is_adapted_ptr: tl.tensor,
    coefficients_ptr: tl.tensor,
    weight_decay: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Write one parameter tensor's LARS factor and weight decay to `coefficients[tensor]`.

    The factor is the trust ratio, computed from the sums of squares of the tensor's rows. A tensor
    that LARS does not adapt gets a factor of 1 and no weight decay.
    """
    tensor = tl.program_id(0)
    first, end = tl.load(bounds_ptr + tensor), tl.load(bounds_ptr + tensor + 1)
    of_weights, of_direction = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32)
    while first < end:
        row = first + tl.arange(0, BLOCK)
        of_weights += tl.load(squares_ptr + 2 * row, mask=row < end, other=0.0)
        of_direction += tl.load(squares_ptr + 2 * row + 1, mask=row < end, other=0.0)
        first += BLOCK
    weight_norm, direction_norm = tl.sqrt(tl.sum(of_weights)), tl.sqrt(tl.sum(of_direction))
    is_adapted = tl.load(is_adapted_ptr + tensor) != 0
    is_scaled = is_adapted & (weight_norm > 0) & (direction_norm > 0)
    factor = _TRUST * weight_norm / tl.where(is_scaled, direction_norm, 1.0)
    tl.store(coefficients_ptr + 2 * tensor, tl.where(is_scaled, factor, 1.0))
    tl.store(coefficients_ptr + 2 * tensor + 1, tl.where(is_adapted, weight_decay, 0.0))


@triton.jit(do_not_specialize=["rows"], do_not_specialize_on_alignment=RATES)
def lars_kernel(
    weights_ptr: tl.tensor,
    grad_ptr: tl.tensor,
    weights_copy_ptr: tl.tensor,
    key_ptr: tl.tensor,
    key_copy_ptr: tl.tensor,
    lr_ptr: tl.tensor,
    key_rate_ptr: tl.tensor,
    loss_scale_ptr: tl.tensor,
    finite_ptr: tl.tensor,
    velocity_ptr: tl.tensor,
    owners_ptr: tl.tensor,
    coefficients_ptr: tl.tensor,
    rows: tl.tensor,
    momentum: tl.tensor,
    ROWS: tl.constexpr,
) -> None:
    """Take one LARS step on a block of rows of the flat buffers, then update the key encoder.

        velocity = momentum * velocity + factor * (grad / loss_scale + weight_decay * weights)
        weights -= lr * velocity

    `factor` and `weight_decay` are the `coefficients` of the tensor that each row belongs to.
    Nothing changes unless the `finite` flag is set.
    """
    if tl.load(finite_ptr):
        row, at, inside = locate(rows, ROWS)
        of_owner = coefficients_ptr + 2 * tl.load(owners_ptr + row, mask=row < rows, other=0)
        factor, weight_decay = tl.load(of_owner)[:, None], tl.load(of_owner + 1)[:, None]
        weights = tl.load(weights_ptr + at, mask=inside)
        grad = tl.load(grad_ptr + at, mask=inside) * (1.0 / tl.load(loss_scale_ptr))
        velocity = tl.load(velocity_ptr + at, mask=inside)
        velocity = momentum * velocity + factor * (grad + weight_decay * weights)
        weights -= tl.load(lr_ptr) * velocity
        store_and_follow(
            weights, at, inside, weights_ptr, weights_copy_ptr, key_ptr, key_copy_ptr, key_rate_ptr
        )
        tl.store(velocity_ptr + at, velocity, mask=inside)


@operator()
def _lars_coefficients(
    weights: Tensor,
    grad: Tensor,
    loss_scale: Tensor,
    bounds: Tensor,
    is_adapted: Tensor,
    weight_decay: float,
) -> Tensor:
    grid, rows, per_program = tiling(weights)
    squares, coefficients = weights.new_empty(rows, 2), weights.new_empty(len(is_adapted), 2)
    launch(
        lars_squares_kernel, grid,
        weights, grad, loss_scale, squares, rows, weight_decay, ROWS=per_program, num_warps=8,
    )  # fmt: skip
    launch(
        lars_coefficients_kernel, (len(is_adapted),),
        squares, bounds, is_adapted, coefficients, weight_decay,
        BLOCK=tile(on_gpu=4096, interpreted=1 << 14), num_warps=8,
    )  # fmt: skip
    return coefficients


@operator(mutates=[*WRITTEN, "velocity"])
def _lars_step(
    weights: Tensor,
    grad: Tensor,
    weights_copy: Tensor | None,
    key_weights: Tensor | None,
    key_copy: Tensor | None,
    lr: Tensor,
    key_rate: Tensor,
    loss_scale: Tensor,
    finite: Tensor,
    velocity: Tensor,
    owners: Tensor,
    coefficients: Tensor,
    momentum: float,
) -> None:
    grid, rows, per_program = tiling(weights)
    launch(
        lars_kernel, grid,
        weights, grad, weights_copy, key_weights, key_copy, lr, key_rate, loss_scale, finite,
        velocity, owners, coefficients, rows, momentum, ROWS=per_program, num_warps=8,
    )  # fmt: skip
