"""Where Triton can run. Each kernel's caller says whether it is to, with `in_triton`."""

import torch
import triton
from torch import Tensor

OPTIMIZERS = ("sgd", "lars", "adamw", "muon")
KERNELS = ("ema", "info_nce", "batch_norm", "fold", *OPTIMIZERS, "color", "crop")
# Triton reads TRITON_INTERPRET once, as it is imported, so this holds for the whole process.
INTERPRETED: bool = triton.knobs.runtime.interpret


def runs_on(kernel: str, capability: tuple[int, int]) -> bool:
    """Before Ampere, the kernels that multiply matrices spill, or overflow the shared memory."""
    return capability >= (8, 0) or kernel not in ("info_nce", "fold", "color")


def triton_by_default(kernel: str, tensor: Tensor) -> bool:
    """The choice that the public kernels make, in a user's own loop."""
    if tensor.dtype == torch.float64:
        return False
    if tensor.is_cuda:
        return runs_on(kernel, torch.cuda.get_device_capability(tensor.device))
    return INTERPRETED and tensor.is_cpu
