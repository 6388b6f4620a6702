"""Shared code for comparing a fast implementation's results with its reference's.

A check is a function that runs the fast path and returns each error as a `Gap`, which carries its
own limit. `first_fault` runs a check, and returns the reason, if any, not to use the fast path.
"""

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from torch import Tensor

Tensors = dict[str, Tensor]

# One wrong tile hardly changes the error's norm, so the largest single error has a limit too: this
# multiple of the tolerance.
_WORST_TOLERANCES = 4


class Fault(Exception):
    """An error raised when a fast implementation cannot be used. Its message tells the user why."""


class Gap(NamedTuple):
    """One measured error between an output and its reference, with the largest error allowed.

    `size` is a relative error, unless `measure` names a unit.
    """

    output: str
    measure: str  # How the error was measured, such as "in norm" or "at its worst".
    size: float
    limit: float

    @property
    def is_allowed(self) -> bool:
        return self.size <= self.limit  # A NaN fails this comparison, so it is never allowed.

    def __str__(self) -> str:
        return (
            f"its {self.output} is off by {self.size:.1e} {self.measure}, "
            f"where {self.limit:.2g} is allowed"
        )


class Expected(NamedTuple):
    """The reference values for one output of a kernel, and how far the output may be from them.

    The error's norm may be at most `tolerance * max(norm(values), least_norm)`.
    """

    values: Tensor
    tolerance: float
    least_norm: Tensor | float = 0.0
    repeats: bool = True  # Whether a second run must give the same bits.


def first_fault(check: Callable[..., Iterable[Gap]], *arguments: object) -> str | None:
    """Run `check(*arguments)`, and return a description of what went wrong, or None if it passed.

    The description is of the first error that exceeds its limit, or of the exception that the check
    raised. An out-of-memory error is raised again instead.
    """
    try:
        return next((str(gap) for gap in check(*arguments) if not gap.is_allowed), None)
    except torch.OutOfMemoryError:
        raise  # The training step would not fit either, so the fast path is not to blame.
    except Fault as fault:
        return str(fault)
    except Exception as error:  # Compilers, drivers and decoders fail in many ways.
        return f"{type(error).__name__}: {error}"


def norm(values: Tensor) -> Tensor:
    """Return the L2 norm, summed in at least fp32, without making an fp32 copy of 16-bit values."""
    wide = torch.promote_types(values.dtype, torch.float32)
    length: Tensor = torch.linalg.vector_norm(values, dtype=wide)
    return length


def relative_error(actual: Tensor, wanted: Tensor) -> float:
    return float(norm(actual - wanted) / norm(wanted))


def compare(outputs: Tensors, expected: dict[str, Expected], unequal: Tensors) -> list[Gap]:
    """Return the errors of each output against its expected values: in norm, and at the worst.

    `unequal` maps an output's name to the fraction of its elements that differed in a second run.
    That fraction is reported too, with a limit of zero, if the output must be repeatable.
    """
    found: list[tuple[str, str, Tensor, float]] = []
    for name, each in expected.items():
        in_norm, at_worst = _relative_errors(outputs[name], each)
        found.append((name, "in norm", in_norm, each.tolerance))
        found.append((name, "at its worst", at_worst, _WORST_TOLERANCES * each.tolerance))
        if name in unequal and each.repeats:
            found.append((name, "between two runs", unequal[name].to(in_norm.device), 0.0))
    # All sizes are read in one transfer, so that the host waits for the GPU only once.
    sizes = torch.stack([size.float() for _, _, size, _ in found]).tolist()
    return [
        Gap(name, measure, size, limit)
        for (name, measure, _, limit), size in zip(found, sizes, strict=True)
    ]


def _relative_errors(actual: Tensor, expected: Expected) -> tuple[Tensor, Tensor]:
    """Return two relative errors of `actual`: the error in norm, and the worst single error.

    A single error is divided by the largest expected magnitude in its row, where a row runs along
    dimension 1, such as one pixel's channels. That divisor is at least the whole tensor's root mean
    square, since a row of small values may be what is left after larger terms cancel.
    """
    wanted = expected.values
    actual = actual.to(wanted.device)
    if wanted.dtype == torch.uint8:
        actual, wanted = actual.float(), wanted.float()
    error, row = actual - wanted, 1 if wanted.ndim > 1 else 0
    scale = norm(wanted).clamp_min(expected.least_norm).clamp_min(1e-30)
    row_scales = wanted.abs().amax(row).to(scale.dtype).maximum(scale / math.sqrt(wanted.numel()))
    return norm(error) / scale, (error.abs_().amax(row) / row_scales).max()
