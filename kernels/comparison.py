"""The one way in which a fast path's results are compared with its reference's.

A check runs the fast path, and measures each error as a `Gap`, which carries its own limit.
`first_fault` runs the check, and returns the reason why the fast path must not be used.
"""

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from torch import Tensor

Tensors = dict[str, Tensor]

# One wrong tile hardly moves a norm. So no single error may exceed this many tolerances.
_WORST_TOLERANCES = 4


class Fault(Exception):
    """A fast path cannot be used. The message tells the user why."""


class Gap(NamedTuple):
    """One error of one output. Its size is relative, unless the `measure` names a unit."""

    output: str
    measure: str  # Such as "in norm" or "at its worst".
    size: float
    limit: float

    @property
    def is_allowed(self) -> bool:
        return self.size <= self.limit  # A NaN is not.

    def __str__(self) -> str:
        return (
            f"its {self.output} is off by {self.size:.1e} {self.measure}, "
            f"where {self.limit:.2g} is allowed"
        )


class Expected(NamedTuple):
    """The error's norm may be `tolerance` times that of `values`, or of `least_norm` if larger."""

    values: Tensor
    tolerance: float
    least_norm: Tensor | float = 0.0
    repeats: bool = True  # Whether a second run must give the same bits.


def first_fault(check: Callable[..., Iterable[Gap]], *arguments: object) -> str | None:
    """Run `check(*arguments)`. Describe its first gap that is too large, or its failure."""
    try:
        return next((str(gap) for gap in check(*arguments) if not gap.is_allowed), None)
    except torch.OutOfMemoryError:
        raise  # The step would not fit either, and that is no fault of the fast path's.
    except Fault as fault:
        return str(fault)
    except Exception as error:  # Compilers, drivers and decoders fail in many ways.
        return f"{type(error).__name__}: {error}"


def norm(values: Tensor) -> Tensor:
    """Return the norm, summed in fp32 at least, with no wide copy of a 16-bit tensor."""
    wide = torch.promote_types(values.dtype, torch.float32)
    length: Tensor = torch.linalg.vector_norm(values, dtype=wide)
    return length


def relative_error(actual: Tensor, wanted: Tensor) -> float:
    return float(norm(actual - wanted) / norm(wanted))


def compare(outputs: Tensors, expected: dict[str, Expected], unequal: Tensors) -> list[Gap]:
    """Return each output's gaps. `unequal` is the share of it that differed in a second run."""
    found: list[tuple[str, str, Tensor, float]] = []
    for name, each in expected.items():
        in_norm, at_worst = _relative_errors(outputs[name], each)
        found.append((name, "in norm", in_norm, each.tolerance))
        found.append((name, "at its worst", at_worst, _WORST_TOLERANCES * each.tolerance))
        if name in unequal and each.repeats:
            found.append((name, "between two runs", unequal[name].to(in_norm.device), 0.0))
    sizes = torch.stack([size.float() for _, _, size, _ in found]).tolist()  # One wait for a GPU.
    return [
        Gap(name, measure, size, limit)
        for (name, measure, _, limit), size in zip(found, sizes, strict=True)
    ]


def _relative_errors(actual: Tensor, expected: Expected) -> tuple[Tensor, Tensor]:
    """The error's norm, and the largest error against the largest value in its own row.

    A row runs along dimension 1, such as a pixel's channels. Rows of small values count as having
    the whole tensor's root mean square, since they may be what is left of larger terms.
    """
    wanted = expected.values
    actual = actual.to(wanted.device)
    if wanted.dtype == torch.uint8:
        actual, wanted = actual.float(), wanted.float()
    error, row = actual - wanted, 1 if wanted.ndim > 1 else 0
    scale = norm(wanted).clamp_min(expected.least_norm).clamp_min(1e-30)
    row_scales = wanted.abs().amax(row).to(scale.dtype).maximum(scale / math.sqrt(wanted.numel()))
    return norm(error) / scale, (error.abs_().amax(row) / row_scales).max()
