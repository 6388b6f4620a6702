"""The names of the kernels, and the rules for which devices can run them in Triton.

A kernel's caller chooses between Triton and the reference implementation by passing `in_triton`.
"""

import torch
import triton
from torch import Tensor

OPTIMIZERS = ("sgd", "lars", "adamw", "muon")
KERNELS = ("ema", "info_nce", "batch_norm", "fold", *OPTIMIZERS, "color", "crop")
# Triton reads TRITON_INTERPRET once, as it is imported, so this holds for the whole process.
INTERPRETED: bool = triton.knobs.runtime.interpret


def runs_on(kernel: str, capability: tuple[int, int]) -> bool:
    """Return whether the named kernel can run on a GPU of this CUDA compute capability.

    Before Ampere, the kernels that multiply matrices spill registers or overflow shared memory.
    """
    return capability >= (8, 0) or kernel not in ("info_nce", "fold", "color")


def triton_by_default(kernel: str, tensor: Tensor) -> bool:
    """Return whether to run the named kernel in Triton, given `tensor`'s dtype and device.

    The public functions decide this way, since a user's own training loop passes no `in_triton`.
    """
    if tensor.dtype == torch.float64:
        return False
    if tensor.is_cuda:
        return runs_on(kernel, torch.cuda.get_device_capability(tensor.device))
    return INTERPRETED and tensor.is_cpu
