"""The start-up check that each kernel, as compiled for this device, agrees with plain torch."""

import os
import shutil
import sysconfig
from collections.abc import Iterable
from pathlib import Path

import torch

from mocofast.kernels.batch_norm.cpu.library import DTYPES
from mocofast.kernels.check_cases import Case, Noise
from mocofast.kernels.check_cases.batch_norm import CppBatchNormCase
from mocofast.kernels.comparison import Gap, Tensors, compare, first_fault
from mocofast.kernels.dispatch import INTERPRETED


def find_faults(cases: Iterable[Case], device: torch.device) -> dict[str, str]:
    """Run the check cases, and return the reason for each failing kernel, keyed by its name.

    A kernel fails if it does not compile or if it gives a wrong result.
    """
    faults: dict[str, str] = {}
    noise = Noise(device)
    for case in cases:
        if case.kernel not in faults and (fault := first_fault(measure_gaps, case, noise)):
            hint = why_triton_cannot_build()
            faults[case.kernel] = f"{fault} ({hint})" if hint else fault
    return faults


@torch.enable_grad()
def why_cpp_cannot_run(dtype: torch.dtype) -> str | None:
    """Return why the C++ BatchNorm layer cannot be used with `dtype`, or None if it works.

    The check also compiles the layer's library, unless that is already in the cache.
    """
    if dtype not in DTYPES:
        return "it takes only bf16 and fp32"
    noise = Noise(torch.device("cpu"))
    for shortcut in ("none", "identity", "projection"):
        case = CppBatchNormCase(
            shape=(6, 77, 5, 3),  # 77 channels fill several SIMD vectors and leave a remainder.
            dtype=dtype,
            group_size=3,
            shortcut=shortcut,
            pool=False,
            consumers=1 if shortcut == "none" else 2,
        )
        if fault := first_fault(measure_gaps, case, noise):
            return fault
    return None


def measure_gaps(case: Case, noise: Noise) -> list[Gap]:
    """Run a check case, and return the errors of all its outputs, each with its allowed limit."""
    inputs = case.make_inputs(noise)
    outputs = case.run(inputs)
    # A second run that differs from the first reveals a race. The interpreter runs one program at a
    # time and cannot race, so the second run is skipped there.
    unequal = {} if INTERPRETED else _unequal_shares(outputs, case.run(inputs))
    return compare(outputs, case.expect(inputs, outputs), unequal)


def _unequal_shares(first: Tensors, second: Tensors) -> Tensors:
    return {name: (t != second[name]).count_nonzero() / t.numel() for name, t in first.items()}


def why_triton_cannot_build() -> str | None:
    """Return a message if the C compiler or the `Python.h` that Triton needs is missing, or None.

    Triton compiles a small C extension on first use, and slim containers lack the tools for it.
    """
    compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    if not any(shutil.which(compiler) for compiler in compilers):
        return "Triton needs a C compiler: install gcc, or set CC"
    if not Path(sysconfig.get_path("include", "posix_prefix"), "Python.h").exists():
        return "Triton needs Python.h: install python3-dev"
    return None
