"""SGD, weight decay, the momentum update and the 16-bit weight copies, in one pass."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from mocofast.kernels.dispatch import uses_triton
from mocofast.kernels.launch import launch, operator, tile


class SgdBuffers(NamedTuple):
    """Flat tensors of one length. The copies and the key encoder may be absent."""

    weights: Tensor
    grad: Tensor
    velocity: Tensor
    weights_copy: Tensor | None
    key_weights: Tensor | None
    key_copy: Tensor | None


class SgdRule(NamedTuple):
    momentum: float
    weight_decay: float
    key_momentum: float


def sgd_definition_(
    buffers: SgdBuffers, rule: SgdRule, lr: Tensor, loss_scale: Tensor, finite: Tensor
) -> None:
    weights, grad, velocity = buffers[:3]
    moved = rule.momentum * velocity + grad / loss_scale + rule.weight_decay * weights
    torch.where(finite, moved, velocity, out=velocity)
    weights.addcmul_(velocity, lr * finite, value=-1)
    follow_weights_(buffers, rule, finite)


def follow_weights_(buffers: SgdBuffers, rule: SgdRule, finite: Tensor) -> None:
    """Move the key encoder toward the new weights, and refresh the 16-bit copies."""
    if buffers.weights_copy is not None:
        buffers.weights_copy.copy_(buffers.weights)
    if buffers.key_weights is not None:
        rate = finite.to(buffers.weights.dtype) * (1 - rule.key_momentum)
        buffers.key_weights.lerp_(buffers.weights, rate)
        if buffers.key_copy is not None:
            buffers.key_copy.copy_(buffers.key_weights)


def sgd_step_(
    buffers: SgdBuffers, rule: SgdRule, lr: Tensor, loss_scale: Tensor, finite: Tensor
) -> None:
    """Update every buffer, or none unless `finite`. The three scalars stay on the device."""
    if uses_triton("sgd", buffers.weights):
        _sgd_step(*buffers, lr, loss_scale, finite, *rule)
    else:
        sgd_definition_(buffers, rule, lr, loss_scale, finite)


@triton.jit
def sgd_kernel(
    weights_ptr: tl.tensor,
    grad_ptr: tl.tensor,
    velocity_ptr: tl.tensor,
    weights_copy_ptr: tl.tensor,
    key_ptr: tl.tensor,
    key_copy_ptr: tl.tensor,
    lr_ptr: tl.tensor,
    loss_scale_ptr: tl.tensor,
    finite_ptr: tl.tensor,
    count: tl.tensor,
    momentum: tl.tensor,
    weight_decay: tl.tensor,
    key_rate: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    if tl.load(finite_ptr):
        at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
        inside = at < count
        weights = tl.load(weights_ptr + at, inside)
        grad = tl.load(grad_ptr + at, inside) * (1.0 / tl.load(loss_scale_ptr))
        velocity = momentum * tl.load(velocity_ptr + at, inside) + grad + weight_decay * weights
        weights -= tl.load(lr_ptr) * velocity
        if key_ptr is not None:
            key = tl.load(key_ptr + at, inside)
            key += key_rate * (weights - key)
            tl.store(key_ptr + at, key, inside)
            if key_copy_ptr is not None:
                tl.store(key_copy_ptr + at, key, inside)
        tl.store(velocity_ptr + at, velocity, inside)
        tl.store(weights_ptr + at, weights, inside)
        if weights_copy_ptr is not None:
            tl.store(weights_copy_ptr + at, weights, inside)


@operator(mutates=["weights", "velocity", "weights_copy", "key_weights", "key_copy"])
def _sgd_step(
    weights: Tensor,
    grad: Tensor,
    velocity: Tensor,
    weights_copy: Tensor | None,
    key_weights: Tensor | None,
    key_copy: Tensor | None,
    lr: Tensor,
    loss_scale: Tensor,
    finite: Tensor,
    momentum: float,
    weight_decay: float,
    key_momentum: float,
) -> None:
    block = tile(2048, 1 << 19)
    launch(
        sgd_kernel, (triton.cdiv(len(weights), block),),
        weights, grad, velocity, weights_copy, key_weights, key_copy, lr, loss_scale, finite,
        len(weights), momentum, weight_decay, 1.0 - key_momentum, BLOCK=block, num_warps=8,
    )  # fmt: skip
