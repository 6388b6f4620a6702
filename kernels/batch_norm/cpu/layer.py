"""The autograd wrapper around the C++ code that fuses BatchNorm, shortcut and ReLU on a CPU."""

import ctypes
from typing import Any

import torch
from torch import Tensor

from mocofast.kernels.batch_norm.cpu.library import load_library
from mocofast.kernels.batch_norm.reference import EPSILON, Activation, Branch, max_pool


def cpp_batch_norm_relu(
    branch: Branch, group_size: int, shortcut: Branch | Tensor | None = None, pool: bool = False
) -> tuple[Activation, list[Tensor]]:
    other = shortcut if isinstance(shortcut, Branch) else (shortcut, None, None)
    _require_matching(branch.x, group_size, other[0], [*branch[1:], *other[1:]])
    main, skip, *moments = _BatchNormRelu.apply(*branch, *other, len(branch.x) // group_size)
    if pool:
        main = skip = max_pool(main)
    return Activation(main, skip), [each for each in moments if each is not None]


def _require_matching(
    x: Tensor, group_size: int, other: Tensor | None, vectors: list[Tensor | None]
) -> None:
    """Raise ValueError unless the tensors have the shapes, dtypes and device that the C++ expects.

    All must be on the CPU. `other` must match `x`, each of `vectors` must be fp32 `[C]`, and the
    batch must divide into whole BN groups. The C++ gets only raw addresses, so a mismatch would
    make it read memory outside a tensor.
    """
    found = {(t.shape, t.dtype, t.device.type) for t in (x, other, *vectors) if t is not None}
    wanted = {(x.shape, x.dtype, "cpu"), (x.shape[1:2], torch.float32, "cpu")}
    if found != wanted or len(x) % group_size:
        raise ValueError(f"not one CPU layer, in whole groups of {group_size}: {found}")


class _Layer(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_int64) for name in ("groups", "rows", "channels", "threads")),
        ("epsilon", ctypes.c_double),
    )


def _call(function: str, groups: int, first: Tensor, *rest: Tensor | None) -> None:
    channels = first.shape[1]
    rows = first.numel() // channels // groups
    layer = _Layer(groups, rows, channels, torch.get_num_threads(), EPSILON)
    # Output tensors are already dense, so they are not copied and the C++ writes into the
    # originals.
    dense = [None if t is None else _dense(t) for t in (first, *rest)]
    addresses = (None if t is None else ctypes.c_void_p(t.data_ptr()) for t in dense)
    getattr(load_library(first.dtype), function)(layer, *addresses)


def _dense(x: Tensor) -> Tensor:
    return x.contiguous(memory_format=torch.channels_last) if x.ndim == 4 else x.contiguous()


def _new_activation(like: Tensor) -> Tensor:
    return torch.empty_like(like, memory_format=torch.channels_last)


class _BatchNormRelu(torch.autograd.Function):
    """The autograd function that computes `relu(bn(x) + other)` on a CPU, with the C++ code.

    `other` is the optional shortcut. Given `other_weight` and `other_bias`, it goes through its own
    BatchNorm first.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor,
        other: Tensor | None,
        other_weight: Tensor | None,
        other_bias: Tensor | None,
        groups: int,
    ) -> tuple[Tensor | None, ...]:
        y, moments = _new_activation(x), weight.new_empty(groups, 2, len(weight))
        other_moments = None if other_weight is None else torch.empty_like(moments)
        shortcut = other, other_weight, other_bias, other_moments
        _call("forward", groups, x, weight, bias, moments, *shortcut, y)

        ctx.has_shortcut = other is not None
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*(m for m in (moments, other_moments) if m is not None))
        projected = () if other_weight is None else (other, other_weight, other_moments)
        ctx.save_for_backward(y, x, weight, moments, *projected)
        return y, y.detach(), moments, other_moments

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        y, x, weight, moments, *projected = ctx.saved_tensors
        grad, second_grad = grads[:2] if grads[0] is not None else (grads[1], None)
        assert grad is not None
        # `gated` receives the gradient after the ReLU's mask, which is also the shortcut's
        # gradient. Without a shortcut, the input's gradient overwrites it.
        gated, groups = _new_activation(y), len(moments)
        x_grad = _new_activation(x) if ctx.has_shortcut else gated
        sums = weight.new_zeros(2, len(weight))
        _call("backward", groups, grad, second_grad, y, x, weight, moments, gated, x_grad, *sums)

        other_sums: Any = None, None
        if projected:
            other_sums = torch.zeros_like(sums)
            _call("backward", groups, gated, None, y, *projected, gated, gated, *other_sums)
        return x_grad, *sums, gated if ctx.has_shortcut else None, *other_sums, None
