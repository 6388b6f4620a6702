"""Each Triton kernel against plain torch, on this card and this version of Triton."""

import os
import shutil
import sysconfig
from collections.abc import Iterable
from pathlib import Path

import torch

from mocofast.kernels.check_cases import Case, Noise, norm


def find_faults(cases: Iterable[Case], device: torch.device) -> dict[str, str]:
    """Why each kernel that fails to compile, or that gives a wrong result, cannot be used."""
    faults: dict[str, str] = {}
    noise = Noise(device)
    for case in cases:
        if case.kernel not in faults and (fault := _find_fault(case, noise)):
            faults[case.kernel] = fault
    return faults


def _find_fault(case: Case, noise: Noise) -> str | None:
    inputs = case.make_inputs(noise)
    try:
        outputs = case.run(inputs)
    except torch.OutOfMemoryError:
        raise  # The step would not fit either, and that is no fault of the kernel's.
    except Exception as error:  # Compilers fail in many ways, and all have one remedy.
        problem = f"{type(error).__name__}: {error}"
        hint = why_triton_cannot_build()
        return f"{problem} ({hint})" if hint else problem

    for name, (wanted, tolerance, least_norm) in case.expect(inputs, outputs).items():
        actual = outputs[name].to(wanted.device)
        if wanted.dtype == torch.uint8:
            actual, wanted = actual.float(), wanted.float()
        gap = norm(actual - wanted).item()
        scale = max(norm(wanted).item(), float(least_norm))
        if not gap <= tolerance * scale:
            relative = gap / (scale or 1)
            return f"its {name} is off by {relative:.1e}, where {tolerance:.0e} is allowed"
    return None


def why_triton_cannot_build() -> str | None:
    """Triton compiles a small C extension on first use. Slim containers lack the tools."""
    compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    if not any(shutil.which(compiler) for compiler in compilers):
        return "Triton needs a C compiler: install gcc, or set CC"
    if not Path(sysconfig.get_path("include", "posix_prefix"), "Python.h").exists():
        return "Triton needs Python.h: install python3-dev"
    return None
