"""SGD with momentum and weight decay, in one pass over the flat parameter buffers."""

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


def sgd_reference_(buffers: Buffers, scalars: Scalars, velocity: Tensor, rule: Rule) -> None:
    weights, grad = buffers.weights, buffers.grad / scalars.loss_scale
    moved = rule.momentum * velocity + grad + rule.weight_decay * weights
    torch.where(scalars.finite, moved, velocity, out=velocity)
    weights.addcmul_(velocity, scalars.finite * scalars.lr, value=-1)
    follow_weights_(buffers, scalars)


def sgd_step_(buffers: Buffers, scalars: Scalars, velocity: Tensor, rule: Rule) -> None:
    _sgd_step(*buffers, *scalars, velocity, *rule)


@triton.jit(do_not_specialize_on_alignment=RATES)
def sgd_kernel(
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
    count: tl.tensor,
    momentum: tl.tensor,
    weight_decay: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Take one SGD step on flat buffers of `count` numbers, then update the key encoder.

        velocity = momentum * velocity + grad / loss_scale + weight_decay * weights
        weights -= lr * velocity

    Nothing changes unless the `finite` flag is set.
    """
    if tl.load(finite_ptr):
        at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
        inside = at < count
        weights = tl.load(weights_ptr + at, mask=inside)
        grad = tl.load(grad_ptr + at, mask=inside) * (1.0 / tl.load(loss_scale_ptr))
        velocity = tl.load(velocity_ptr + at, mask=inside)
        velocity = momentum * velocity + grad + weight_decay * weights
        weights -= tl.load(lr_ptr) * velocity
        store_and_follow(
            weights, at, inside, weights_ptr, weights_copy_ptr, key_ptr, key_copy_ptr, key_rate_ptr
        )
        tl.store(velocity_ptr + at, velocity, mask=inside)


@operator(mutates=[*WRITTEN, "velocity"])
def _sgd_step(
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
    momentum: float,
    weight_decay: float,
) -> None:
    block = tile(on_gpu=2048, interpreted=1 << 19)
    launch(
        sgd_kernel, (triton.cdiv(len(weights), block),),
        weights, grad, weights_copy, key_weights, key_copy, lr, key_rate, loss_scale, finite,
        velocity, len(weights), momentum, weight_decay, BLOCK=block, num_warps=8,
    )  # fmt: skip
