"""SGD, weight decay, the momentum update and the 16-bit weight copies, in one pass."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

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


def sgd_reference_(
    buffers: SgdBuffers, rule: SgdRule, lr: Tensor, loss_scale: Tensor, finite: Tensor
) -> None:
    weights, grad, velocity = buffers.weights, buffers.grad, buffers.velocity
    moved = rule.momentum * velocity + grad / loss_scale + rule.weight_decay * weights
    torch.where(finite, moved, velocity, out=velocity)
    weights.addcmul_(velocity, torch.where(finite, lr, 0), value=-1)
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
    """In Triton: update every buffer, or none unless `finite`. The scalars stay on the device."""
    _sgd_step(*buffers, lr, loss_scale, finite, *rule)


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
    """On flat buffers of `count` numbers, and only if `finite`:

        velocity = momentum * velocity + grad / loss_scale + weight_decay * weights
        weights -= lr * velocity
        key += key_rate * (weights - key)          MoCo's momentum update, with key_rate = 1 - m

    The two copies receive `weights` and `key`, rounded to 16 bits.
    """
    if tl.load(finite_ptr):
        at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
        inside = at < count
        weights = tl.load(weights_ptr + at, mask=inside)
        grad = tl.load(grad_ptr + at, mask=inside) * (1.0 / tl.load(loss_scale_ptr))
        velocity = (
            momentum * tl.load(velocity_ptr + at, mask=inside) + grad + weight_decay * weights
        )
        weights -= tl.load(lr_ptr) * velocity
        if key_ptr is not None:
            key = tl.load(key_ptr + at, mask=inside)
            key += key_rate * (weights - key)
            tl.store(key_ptr + at, key, mask=inside)
            if key_copy_ptr is not None:
                tl.store(key_copy_ptr + at, key, mask=inside)
        tl.store(velocity_ptr + at, velocity, mask=inside)
        tl.store(weights_ptr + at, weights, mask=inside)
        if weights_copy_ptr is not None:
            tl.store(weights_copy_ptr + at, weights, mask=inside)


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
    block = tile(on_gpu=2048, interpreted=1 << 19)
    launch(
        sgd_kernel, (triton.cdiv(len(weights), block),),
        weights, grad, velocity, weights_copy, key_weights, key_copy, lr, loss_scale, finite,
        len(weights), momentum, weight_decay, 1.0 - key_momentum, BLOCK=block, num_warps=8,
    )  # fmt: skip
