"""The Muon optimizer (Jordan et al., 2024), which orthogonalises each weight matrix's update.

For each matrix W, flattened to `[out, -1]`, with gradient g:

    velocity = momentum * velocity + g
    W -= lr * (sqrt(max(1, rows / columns)) * orthogonalise(g + momentum * velocity) + decay * W)

Other tensors use SGD with the same momentum, at `vector_scale` times the learning rate and with no
weight decay.

One pass overwrites each gradient with its update direction. Matrix products then orthogonalise
those directions in batches, and a second pass updates the weights. The flat buffers are divided
into rows, as `rows.py` describes.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from mocofast.kernels.launch import launch, operator
from mocofast.kernels.optim.buffers import (
    RATES,
    WRITTEN,
    Buffers,
    Rule,
    Scalars,
    follow_weights_,
    store_and_follow,
)
from mocofast.kernels.optim.matrix_batches import MatrixBatches, orthogonalise_in_batches_
from mocofast.kernels.optim.newton_schulz import orthogonalised
from mocofast.kernels.optim.rows import ROW, locate, tiling


class MuonState(NamedTuple):
    velocity: Tensor
    is_matrix: Tensor  # [rows]: whether each row of the flat buffers belongs to a matrix
    # For each matrix shape, the offsets in the flat buffers at which such matrices begin.
    starts: dict[tuple[int, int], list[int]]
    vector_scale: float
    dtype: torch.dtype  # The dtype of the matrix products that orthogonalise.
    batches: MatrixBatches  # How the Triton path arranges the matrices in batches.

    @classmethod
    def for_shapes(
        cls, velocity: Tensor, shapes: Sequence[torch.Size], vector_scale: float, dtype: torch.dtype
    ) -> "MuonState":
        starts, flags = defaultdict(list), list[bool]()
        for shape in shapes:
            # A ViT's class token and position embedding are `[1, ...]`. They are not linear maps,
            # so they do not count as matrices.
            is_matrix = len(shape) > 1 and 1 < shape[0] < shape.numel()
            if is_matrix:
                starts[shape[0], shape[1:].numel()].append(len(flags) * ROW)
            flags += [is_matrix] * triton.cdiv(shape.numel(), ROW)
        of_rows, batches = (
            torch.tensor(flags).to(velocity.device),
            MatrixBatches.of(starts, velocity.device),
        )
        return cls(velocity, of_rows, starts, vector_scale, dtype, batches)


def _orthogonalise_(directions: Tensor, state: MuonState) -> None:
    """Orthogonalise and scale each matrix's update in the flat buffer `directions`, in place.

    A convolution's columns are in channels-last order, which makes no difference to the result.
    """
    for (rows, columns), starts in state.starts.items():
        matrices = [directions[at : at + rows * columns].view(rows, columns) for at in starts]
        stacked = torch.stack(matrices)
        scale = max(1, rows / columns) ** 0.5
        torch.mul(orthogonalised(stacked, state.dtype), scale, out=stacked)
        torch._foreach_copy_(matrices, stacked.unbind())


def muon_reference_(buffers: Buffers, scalars: Scalars, state: MuonState, rule: Rule) -> None:
    weights, direction, velocity = (t.view(-1, ROW) for t in (*buffers[:2], state.velocity))
    is_matrix, grad = state.is_matrix[:, None], direction / scalars.loss_scale
    torch.where(scalars.finite, grad.add(velocity, alpha=rule.momentum), velocity, out=velocity)
    nesterov = grad.add_(velocity, alpha=rule.momentum)
    torch.where(is_matrix, nesterov, state.vector_scale * velocity, out=nesterov)
    torch.where(scalars.finite, nesterov, nesterov.new_zeros(()), out=direction)
    _orthogonalise_(buffers.grad, state)
    step = direction.addcmul(weights, is_matrix, value=rule.weight_decay)
    weights.addcmul_(step, scalars.finite * scalars.lr, value=-1)
    follow_weights_(buffers, scalars)


def muon_step_(buffers: Buffers, scalars: Scalars, state: MuonState, rule: Rule) -> None:
    velocity, is_matrix, _, vector_scale, dtype, batches = state
    flags = scalars.loss_scale, scalars.finite
    _muon_directions(buffers.grad, *flags, velocity, is_matrix, rule.momentum, vector_scale)
    orthogonalise_in_batches_(buffers.grad, batches, dtype)
    _muon_step(*buffers, scalars.lr, scalars.key_rate, scalars.finite, is_matrix, rule.weight_decay)


@triton.jit(do_not_specialize=["rows"])
def muon_directions_kernel(
    grad_ptr: tl.tensor,
    loss_scale_ptr: tl.tensor,
    finite_ptr: tl.tensor,
    velocity_ptr: tl.tensor,
    is_matrix_ptr: tl.tensor,
    rows: tl.tensor,
    momentum: tl.tensor,
    vector_scale: tl.tensor,
    ROWS: tl.constexpr,
) -> None:
    """Update Muon's velocity, and overwrite `grad` with the direction before orthogonalisation.

        g = grad / loss_scale
        velocity = momentum * velocity + g
        grad = g + momentum * velocity in a matrix, and vector_scale * velocity elsewhere

    Unless the `finite` flag is set, the velocity stays as it is and `grad` becomes zero.
    """
    row, at, inside = locate(rows, ROWS)
    direction = tl.zeros(at.shape, tl.float32)
    if tl.load(finite_ptr):
        is_matrix = tl.load(is_matrix_ptr + row, mask=row < rows, other=0)[:, None] != 0
        grad = tl.load(grad_ptr + at, mask=inside) * (1.0 / tl.load(loss_scale_ptr))
        velocity = momentum * tl.load(velocity_ptr + at, mask=inside) + grad
        tl.store(velocity_ptr + at, velocity, mask=inside)
        direction = tl.where(is_matrix, grad + momentum * velocity, vector_scale * velocity)
    tl.store(grad_ptr + at, direction, mask=inside)


@triton.jit(do_not_specialize=["rows"], do_not_specialize_on_alignment=RATES)
def muon_kernel(
    weights_ptr: tl.tensor,
    direction_ptr: tl.tensor,
    weights_copy_ptr: tl.tensor,
    key_ptr: tl.tensor,
    key_copy_ptr: tl.tensor,
    lr_ptr: tl.tensor,
    key_rate_ptr: tl.tensor,
    finite_ptr: tl.tensor,
    is_matrix_ptr: tl.tensor,
    rows: tl.tensor,
    weight_decay: tl.tensor,
    ROWS: tl.constexpr,
) -> None:
    """Apply Muon's finished update directions to the weights, then update the key encoder.

        weights -= lr * (direction + weight_decay * weights)

    Only matrices get the weight decay. Nothing changes unless the `finite` flag is set.
    """
    if tl.load(finite_ptr):
        row, at, inside = locate(rows, ROWS)
        is_matrix = tl.load(is_matrix_ptr + row, mask=row < rows, other=0)[:, None] != 0
        weights = tl.load(weights_ptr + at, mask=inside)
        decay = tl.where(is_matrix, weight_decay * weights, 0.0)
        weights -= tl.load(lr_ptr) * (tl.load(direction_ptr + at, mask=inside) + decay)
        store_and_follow(
            weights, at, inside, weights_ptr, weights_copy_ptr, key_ptr, key_copy_ptr, key_rate_ptr
        )


@operator(mutates=["grad", "velocity"])
def _muon_directions(
    grad: Tensor,
    loss_scale: Tensor,
    finite: Tensor,
    velocity: Tensor,
    is_matrix: Tensor,
    momentum: float,
    vector_scale: float,
) -> None:
    grid, rows, per_program = tiling(grad)
    launch(
        muon_directions_kernel, grid,
        grad, loss_scale, finite, velocity, is_matrix, rows, momentum, vector_scale,
        ROWS=per_program, num_warps=8,
    )  # fmt: skip


@operator(mutates=WRITTEN)
def _muon_step(
    weights: Tensor,
    direction: Tensor,
    weights_copy: Tensor | None,
    key_weights: Tensor | None,
    key_copy: Tensor | None,
    lr: Tensor,
    key_rate: Tensor,
    finite: Tensor,
    is_matrix: Tensor,
    weight_decay: float,
) -> None:
    grid, rows, per_program = tiling(weights)
    launch(
        muon_kernel, grid,
        weights, direction, weights_copy, key_weights, key_copy, lr, key_rate, finite,
        is_matrix, rows, weight_decay, ROWS=per_program, num_warps=8,
    )  # fmt: skip
