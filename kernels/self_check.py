"""Each Triton kernel against plain torch, on this card and this version of Triton."""

import math
import os
import shutil
import sysconfig
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from mocofast.kernels.check_cases import Case, Expected, Noise, Tensors, norm
from mocofast.kernels.dispatch import INTERPRETED

# One wrong tile hardly moves a norm. So no single error may exceed this many tolerances.
_WORST_TOLERANCES = 4


class Gap(NamedTuple):
    """One relative error of one output. Between two runs, it is the share of unequal values."""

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


def find_faults(cases: Iterable[Case], device: torch.device) -> dict[str, str]:
    """Why each kernel that fails to compile, or that gives a wrong result, cannot be used."""
    faults: dict[str, str] = {}
    noise = Noise(device)
    for case in cases:
        if case.kernel not in faults and (fault := _find_fault(case, noise)):
            faults[case.kernel] = fault
    return faults


def _find_fault(case: Case, noise: Noise) -> str | None:
    try:
        gaps = measure_gaps(case, noise)
    except torch.OutOfMemoryError:
        raise  # The step would not fit either, and that is no fault of the kernel's.
    except Exception as error:  # Compilers fail in many ways, and all have one remedy.
        problem = f"{type(error).__name__}: {error}"
        hint = why_triton_cannot_build()
        return f"{problem} ({hint})" if hint else problem
    return next((str(gap) for gap in gaps if not gap.is_allowed), None)


def measure_gaps(case: Case, noise: Noise) -> list[Gap]:
    """Runs the case, and gives every error of every output beside its limit."""
    inputs = case.make_inputs(noise)
    outputs = case.run(inputs)
    # The interpreter runs one program at a time, so it has no races to show.
    unequal = {} if INTERPRETED else _unequal_shares(outputs, case.run(inputs))
    return compare(outputs, case.expect(inputs, outputs), unequal)


def _unequal_shares(first: Tensors, second: Tensors) -> Tensors:
    return {name: (t != second[name]).count_nonzero() / t.numel() for name, t in first.items()}


def compare(outputs: Tensors, expected: dict[str, Expected], unequal: Tensors) -> list[Gap]:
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


def why_triton_cannot_build() -> str | None:
    """Triton compiles a small C extension on first use. Slim containers lack the tools."""
    compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    if not any(shutil.which(compiler) for compiler in compilers):
        return "Triton needs a C compiler: install gcc, or set CC"
    if not Path(sysconfig.get_path("include", "posix_prefix"), "Python.h").exists():
        return "Triton needs Python.h: install python3-dev"
    return None
