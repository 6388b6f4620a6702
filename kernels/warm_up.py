"""Parallel compilation of a training run's Triton kernels, before their first use.

Compiled one after another, the kernels would take most of the run's start-up time.
"""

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
    """Return the kernel launches that the check cases would make, without running any kernel.

    The cases are run on meta tensors, which have shapes but no values.
    """
    launches: list[Launch] = []
    noise = Noise(torch.device("meta"))
    with observe_launches(launches.append):
        for case in cases:
            case.run(case.make_inputs(noise))
    return launches


def compile_ahead(cases: Iterable[Case], device: torch.device) -> None:
    """Compile the Triton kernels that the cases launch, in parallel threads, before they are used.

    This works because Triton caches what it has compiled, and its compiler releases the GIL.
    """
    if INTERPRETED:
        return
    distinct = {_likeness(launch): launch for launch in launches_of(cases)}
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        list(pool.map(partial(_compile, device), distinct.values()))


def _likeness(launch: Launch) -> Hashable:
    """Return a key that identifies which compiled variant of its kernel a launch needs.

    Launches with equal keys nearly always share one Triton compilation.
    """
    kinds = [
        arg.dtype if isinstance(arg, Tensor) else arg and (arg == 1, arg % 16 == 0)
        for arg in launch.args
    ]
    return launch.kernel.fn, *kinds, *launch.constants.items()


def _compile(device: torch.device, launch: Launch) -> None:
    # Errors are ignored: a kernel that fails here is compiled again at its real launch, where the
    # self-check reports any failure. So Python 3.11's rare SystemError, raised when two threads
    # parse source at once, only costs a moment.
    with suppress(Exception), torch.cuda.device(device):
        major, minor = torch.cuda.get_device_capability()
        constants = for_architecture(launch.constants, 10 * major + minor)
        compiled = launch.kernel.warmup(*launch.args, grid=launch.grid, **constants)
        # Indexing builds the kernel's launcher, which takes the C compiler as long again.
        compiled[launch.grid]
