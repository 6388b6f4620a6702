"""The one place that picks between a Triton kernel and its torch definition."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
import triton
from torch import Tensor

KERNELS = ("ema", "info_nce", "batch_norm", "sgd", "color", "crop")
INTERPRETED: bool = triton.knobs.runtime.interpret

# A plain global, because the autograd and loader threads must see the same choice.
_chosen: frozenset[str] | None = None


def uses_triton(kernel: str, tensor: Tensor) -> bool:
    if tensor.dtype == torch.float64:
        return False
    if _chosen is not None:
        return kernel in _chosen
    if tensor.is_cuda:
        return runs_on(kernel, torch.cuda.get_device_capability(tensor.device))
    return INTERPRETED and tensor.is_cpu


def runs_on(kernel: str, capability: tuple[int, int]) -> bool:
    """Before Ampere, the kernels that multiply matrices spill, or overflow the shared memory."""
    return capability >= (8, 0) or kernel not in ("info_nce", "color")


@contextmanager
def triton_for(kernels: Iterable[str]) -> Iterator[None]:
    """Run these kernels in Triton and all others by their definitions, on any device."""
    global _chosen
    previous, _chosen = _chosen, frozenset(kernels)
    try:
        yield
    finally:
        _chosen = previous
