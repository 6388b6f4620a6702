"""Named ranges for a profiler's trace, which cost nothing while no profiler runs."""

from contextlib import AbstractContextManager, nullcontext

import torch


def profiler_range(name: str) -> AbstractContextManager[object]:
    if torch._C._autograd._profiler_enabled():
        return torch.profiler.record_function(f"mocofast.{name}")
    return nullcontext()
