"""AdamW with torch's default beta2 and epsilon, in one pass over the flat parameter buffers."""

import math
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

SECOND_BETA, EPSILON = 0.999, 1e-8
_SECOND_RATE, _EPSILON = tl.constexpr(1 - SECOND_BETA), tl.constexpr(EPSILON)


class AdamState(NamedTuple):
    exp_avg: Tensor
    exp_avg_sq: Tensor
    steps: Tensor  # The number of earlier steps with finite gradients. The caller counts them.


def _bias_corrections(state: AdamState, rule: Rule) -> Tensor:
    """Return Adam's two bias corrections, 1 - beta1^t and 1 - beta2^t, for the current step t.

    `expm1` keeps the digits that a plain subtraction would lose.
    """
    count = (state.steps + 1).to(state.exp_avg.dtype)
    return -torch.stack([count * math.log(beta) for beta in (rule.momentum, SECOND_BETA)]).expm1()


def adamw_reference_(buffers: Buffers, scalars: Scalars, state: AdamState, rule: Rule) -> None:
    finite, grad = scalars.finite, buffers.grad / scalars.loss_scale
    exp_avg, exp_avg_sq, _ = state
    torch.where(finite, exp_avg.lerp(grad, 1 - rule.momentum), exp_avg, out=exp_avg)
    torch.where(finite, exp_avg_sq.lerp(grad * grad, 1 - SECOND_BETA), exp_avg_sq, out=exp_avg_sq)
    first, second = _bias_corrections(state, rule)
    direction = exp_avg / first / ((exp_avg_sq / second).sqrt() + EPSILON)
    direction += rule.weight_decay * buffers.weights
    buffers.weights.addcmul_(direction, finite * scalars.lr, value=-1)
    follow_weights_(buffers, scalars)


def adamw_step_(buffers: Buffers, scalars: Scalars, state: AdamState, rule: Rule) -> None:
    corrections = _bias_corrections(state, rule)
    _adamw_step(*buffers, *scalars, state.exp_avg, state.exp_avg_sq, corrections, *rule)


@triton.jit(do_not_specialize_on_alignment=RATES)
def adamw_kernel(
    weights_ptr: tl.tensor,
    grad_ptr: tl.tensor,
    weights_copy_ptr: tl.tensor,
    key_ptr: tl.tensor,
    key_copy_ptr: tl.tensor,
    lr_ptr: tl.tensor,
    key_rate_ptr: tl.tensor,
    loss_scale_ptr: tl.tensor,
    finite_ptr: tl.tensor,
    exp_avg_ptr: tl.tensor,
    exp_avg_sq_ptr: tl.tensor,
    corrections_ptr: tl.tensor,
    count: tl.tensor,
    first_rate: tl.tensor,
    weight_decay: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Take one AdamW step on flat buffers of `count` numbers, then update the key encoder.

        g = grad / loss_scale
        exp_avg += (1 - beta1) * (g - exp_avg)
        exp_avg_sq += (1 - beta2) * (g * g - exp_avg_sq)
        direction = exp_avg / corrections[0] / (sqrt(exp_avg_sq / corrections[1]) + epsilon)
        weights -= lr * (direction + weight_decay * weights)

    Nothing changes unless the `finite` flag is set.
    """
    if tl.load(finite_ptr):
        at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
        inside = at < count
        weights = tl.load(weights_ptr + at, mask=inside)
        grad = tl.load(grad_ptr + at, mask=inside) * (1.0 / tl.load(loss_scale_ptr))
        exp_avg = tl.load(exp_avg_ptr + at, mask=inside)
        exp_avg_sq = tl.load(exp_avg_sq_ptr + at, mask=inside)
        exp_avg += first_rate * (grad - exp_avg)
        exp_avg_sq += _SECOND_RATE * (grad * grad - exp_avg_sq)
        first, second = 1.0 / tl.load(corrections_ptr), 1.0 / tl.load(corrections_ptr + 1)
        direction = exp_avg * first / (tl.sqrt(exp_avg_sq * second) + _EPSILON)
        weights -= tl.load(lr_ptr) * (direction + weight_decay * weights)
        store_and_follow(
            weights, at, inside, weights_ptr, weights_copy_ptr, key_ptr, key_copy_ptr, key_rate_ptr
        )
        tl.store(exp_avg_ptr + at, exp_avg, mask=inside)
        tl.store(exp_avg_sq_ptr + at, exp_avg_sq, mask=inside)


@operator(mutates=[*WRITTEN, "exp_avg", "exp_avg_sq"])
def _adamw_step(
    weights: Tensor,
    grad: Tensor,
    weights_copy: Tensor | None,
    key_weights: Tensor | None,
    key_copy: Tensor | None,
    lr: Tensor,
    key_rate: Tensor,
    loss_scale: Tensor,
    finite: Tensor,
    exp_avg: Tensor,
    exp_avg_sq: Tensor,
    corrections: Tensor,
    first_beta: float,
    weight_decay: float,
) -> None:
    block = tile(on_gpu=2048, interpreted=1 << 19)
    launch(
        adamw_kernel, (triton.cdiv(len(weights), block),),
        weights, grad, weights_copy, key_weights, key_copy, lr, key_rate, loss_scale, finite,
        exp_avg, exp_avg_sq, corrections, len(weights), 1.0 - first_beta, weight_decay,
        BLOCK=block, num_warps=8,
    )  # fmt: skip
