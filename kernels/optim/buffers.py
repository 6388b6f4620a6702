"""The inputs that all the optimizers share, and the last stage of every optimizer step.

That stage is the key encoder's momentum update, and the writing of the 16-bit weight copies.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

# The names of the arguments that every optimizer's launcher writes to.
WRITTEN = ("weights", "weights_copy", "key_weights", "key_copy")
# The kernel arguments that point to the learning rate and to the key encoder's update rate. They
# are neighbours in one small tensor, and their alignment must not make Triton recompile a kernel.
RATES = ("lr_ptr", "key_rate_ptr")


class Buffers(NamedTuple):
    """The flat, equally long tensors of an optimizer step: weights, gradients and key weights.

    `weights_copy` and `key_copy` are 16-bit copies of the query and key encoders' weights, and are
    None if there are no copies. `key_weights` is None if there is no key encoder.
    """

    weights: Tensor
    grad: Tensor
    weights_copy: Tensor | None
    key_weights: Tensor | None
    key_copy: Tensor | None


class Scalars(NamedTuple):
    """The optimizer's inputs that change from step to step, as scalar tensors on the device.

    If `finite` is False, the gradients held an inf or a NaN, and the update changes nothing.
    """

    lr: Tensor
    key_rate: Tensor  # 1 - m, where m is the key encoder's momentum.
    loss_scale: Tensor
    finite: Tensor


class Rule(NamedTuple):
    momentum: float  # The optimizer's momentum, which for AdamW is beta1.
    weight_decay: float


def follow_weights_(buffers: Buffers, scalars: Scalars) -> None:
    """Apply the key encoder's momentum update, and refresh the 16-bit copies of both encoders."""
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
    """Store a block of updated `weights`, and apply MoCo's momentum update to the key encoder.

    The update is `key += key_rate * (weights - key)`. The two `*_copy_ptr` buffers, if given,
    receive `weights` and `key` rounded to 16 bits.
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
