"""Compiling a run's kernels side by side. One after another, they would take most of its start."""

import os
from collections.abc import Hashable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

import torch
from torch import Tensor

from mocofast.kernels.check_cases import Case, Noise
from mocofast.kernels.dispatch import INTERPRETED
from mocofast.kernels.launch import Launch, for_architecture, observe_launches


def launches_of(cases: Iterable[Case]) -> list[Launch]:
    """Found on tensors that have shapes but no values."""
    launches: list[Launch] = []
    noise = Noise(torch.device("meta"))
    with observe_launches(launches.append):
        for case in cases:
            case.run(case.make_inputs(noise))
    return launches


def compile_ahead(cases: Iterable[Case], device: torch.device) -> None:
    """Triton keeps what it has compiled, and its compiler releases the GIL."""
    if INTERPRETED:
        return
    distinct = {_likeness(launch): launch for launch in launches_of(cases)}
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        list(pool.map(partial(_compile, device), distinct.values()))


def _likeness(launch: Launch) -> Hashable:
    """Launches that are alike in this, Triton nearly always compiles as one."""
    kinds = [
        arg.dtype if isinstance(arg, Tensor) else arg and (arg == 1, arg % 16 == 0)
        for arg in launch.args
    ]
    return launch.kernel.fn, *kinds, *launch.constants.items()


def _compile(device: torch.device, launch: Launch) -> None:
    # What fails here is compiled again at its real launch, where the self-check reports a failure.
    # So Python 3.11's rare SystemError, when two threads parse at once, only costs a moment.
    with suppress(Exception), torch.cuda.device(device):
        major, minor = torch.cuda.get_device_capability()
        constants = for_architecture(launch.constants, 10 * major + minor)
        compiled = launch.kernel.warmup(*launch.args, grid=launch.grid, **constants)
        compiled[launch.grid]  # This builds its launcher, which takes a C compiler as long again.
