"""The `doctor` command, which reports versions, devices and the fast paths that work here."""

from typing import Any

import torch
import torch.distributed as dist

from mocofast.bench.stamp import stamp
from mocofast.data.backends.choice import why_unavailable
from mocofast.engine.config import Config
from mocofast.engine.distributed.ranks import Ranks, local_device
from mocofast.engine.runtime.hardware import Hardware
from mocofast.engine.runtime.plan import plan_runtime, why_no_apex
from mocofast.engine.training.kernel_calls import training_cases
from mocofast.kernels.check_cases import OPTIMIZER_CASES, EmaCase
from mocofast.kernels.dispatch import KERNELS, runs_on
from mocofast.kernels.self_check import find_faults, why_triton_cannot_build

_NO_GPU = "there is no CUDA GPU"
# The kernels are checked at this config's sizes, which are small enough for any GPU. A real run
# checks them at its own sizes as it starts.
_CHECKED_RUN = {
    "model.arch": "resnet50",
    "train.fold": "always",
    "data.image_size": 64,
    "train.batch_size": 16,
    "moco": {"bn_group_size": 8, "queue_size": 4096},
}


def examine() -> dict[str, Any]:
    """Return this machine's devices, its library versions and the state of each fast path.

    The entry `fast_paths` maps each path's name to "ok", or to the reason why it does not work.
    """
    device = local_device()
    hardware = Hardware.of(device)
    on_gpu = hardware.is_gpu
    faults = _kernel_faults(device, hardware) if on_gpu else dict.fromkeys(KERNELS, _NO_GPU)
    no_nccl = None if dist.is_nccl_available() else "this torch was built without it"
    reasons = {
        "bf16": None if hardware.has_fast_bf16 else "the device has no bf16 instructions",
        "Triton's C toolchain": why_triton_cannot_build(),
        **{f"{name} kernel": faults.get(name) for name in KERNELS},
        **{f"{name} loader": why_unavailable(name, device) for name in ("dali", "nvjpeg", "cpu")},
        "CUDA graph": None if on_gpu else _NO_GPU,
        "NCCL": no_nccl if on_gpu else _NO_GPU,
        "apex": why_no_apex(hardware),
    }
    fast_paths = {name: reason or "ok" for name, reason in reasons.items()}
    return {**stamp(device), "gpus": torch.cuda.device_count(), "fast_paths": fast_paths}


def _kernel_faults(device: torch.device, hardware: Hardware) -> dict[str, str]:
    config = Config().override(_CHECKED_RUN)
    runtime = plan_runtime(config, Ranks(device), hardware)
    too_new = {name for name in KERNELS if not runs_on(name, hardware.capability)}
    optimizers = [
        case(dtype=runtime.dtype, has_key_encoder=True, finite=True)
        for case in OPTIMIZER_CASES.values()
    ]
    cases = [*training_cases(config, runtime), *optimizers, EmaCase()]
    cases = [case for case in cases if case.kernel not in too_new]
    return find_faults(cases, device) | dict.fromkeys(too_new, "it needs sm_80 or newer")
