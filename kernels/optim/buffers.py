"""What every optimizer works on, and how each ends: the momentum update and the 16-bit copies."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

# The arguments that every optimizer's launcher writes.
WRITTEN = ("weights", "weights_copy", "key_weights", "key_copy")
# Neighbours in one small tensor. Their alignment must not make Triton compile a kernel anew.
RATES = ("lr_ptr", "key_rate_ptr")


class Buffers(NamedTuple):
    """Flat tensors of one length. The copies and the key encoder may be absent."""

    weights: Tensor
    grad: Tensor
    weights_copy: Tensor | None
    key_weights: Tensor | None
    key_copy: Tensor | None


class Scalars(NamedTuple):
    """What changes from step to step, on the device. Unless `finite`, an update changes nothing."""

    lr: Tensor
    key_rate: Tensor  # 1 - m
    loss_scale: Tensor
    finite: Tensor


class Rule(NamedTuple):
    momentum: float  # For AdamW, its first beta.
    weight_decay: float


def follow_weights_(buffers: Buffers, scalars: Scalars) -> None:
    """Move the key encoder toward the new weights, and refresh the 16-bit copies."""
    if buffers.weights_copy is not None:
        buffers.weights_copy.copy_(buffers.weights)
    if buffers.key_weights is not None:
        buffers.key_weights.lerp_(buffers.weights, scalars.finite * scalars.key_rate)
        if buffers.key_copy is not None:
            buffers.key_copy.copy_(buffers.key_weights)


@triton.jit
def store_and_follow(
    weights: tl.tensor,
    at: tl.tensor,
    inside: tl.tensor,
    weights_ptr: tl.tensor,
    weights_copy_ptr: tl.tensor,
    key_ptr: tl.tensor,
    key_copy_ptr: tl.tensor,
    key_rate_ptr: tl.tensor,
) -> None:
    """key += key_rate * (weights - key), which is MoCo's momentum update.

    The two copies receive `weights` and `key`, rounded to 16 bits.
    """
    if key_ptr is not None:
        key = tl.load(key_ptr + at, mask=inside)
        key += tl.load(key_rate_ptr) * (weights - key)
        tl.store(key_ptr + at, key, mask=inside)
        if key_copy_ptr is not None:
            tl.store(key_copy_ptr + at, key, mask=inside)
    tl.store(weights_ptr + at, weights, mask=inside)
    if weights_copy_ptr is not None:
        tl.store(weights_copy_ptr + at, weights, mask=inside)
