"""`doctor`: versions, devices, and which fast paths work here."""

from typing import Any

import torch
import torch.distributed as dist

from mocofast.bench.stamp import stamp
from mocofast.data.choice import why_unavailable
from mocofast.engine.ranks import local_device
from mocofast.engine.runtime import choose_dtype, has_fast_bf16, why_no_apex
from mocofast.kernels.dispatch import KERNELS
from mocofast.kernels.self_check import find_faults

_NO_GPU = "there is no CUDA GPU"


def examine() -> dict[str, Any]:
    """`fast_paths` maps each path to "ok", or to the reason why it does not work."""
    device = local_device()
    on_gpu = device.type == "cuda"
    dtype = choose_dtype("auto", device, [])
    faults = find_faults(KERNELS, device, dtype) if on_gpu else dict.fromkeys(KERNELS, _NO_GPU)
    no_nccl = None if dist.is_nccl_available() else "this torch was built without it"
    reasons = {
        "bf16": None if has_fast_bf16(device) else "the device has no bf16 instructions",
        **{f"{name} kernel": faults.get(name) for name in KERNELS},
        **{f"{name} loader": why_unavailable(name, device) for name in ("dali", "nvjpeg", "cpu")},
        "CUDA graph": None if on_gpu else _NO_GPU,
        "NCCL": no_nccl if on_gpu else _NO_GPU,
        "apex": why_no_apex(device),
    }
    fast_paths = {name: reason or "ok" for name, reason in reasons.items()}
    return {**stamp(device), "gpus": torch.cuda.device_count(), "fast_paths": fast_paths}
