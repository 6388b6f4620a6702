"""Detecting what a device can do, and setting the process-wide cuDNN and malloc options for it."""

import ctypes
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Hardware:
    is_gpu: bool
    has_fast_bf16: bool
    capability: tuple[int, int] = (0, 0)  # A GPU's compute capability.

    @classmethod
    def of(cls, device: torch.device) -> "Hardware":
        if device.type == "cuda":
            has_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
            return cls(True, has_bf16, torch.cuda.get_device_capability(device))
        return cls(
            False, torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
        )


H100 = Hardware(is_gpu=True, has_fast_bf16=True, capability=(9, 0))


def describe_device(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    capability = torch.backends.cpu.get_cpu_capability()
    return f"CPU ({capability}, {torch.get_num_threads()} threads)"


def tune_process(device: torch.device, dtype: torch.dtype) -> None:
    if device.type == "cuda":
        torch.backends.cudnn.benchmark = True
        if dtype == torch.float32:
            # By default, cuDNN multiplies fp32 in TF32, which has the precision of fp16.
            torch.backends.cudnn.allow_tf32 = False
        return
    # glibc returns large freed tensors to the operating system, and every step then page-faults
    # them in again. These settings make it keep the memory.
    mallopt, trim_threshold, mmap_max = ctypes.CDLL(None).mallopt, -1, -4
    mallopt(trim_threshold, -1)
    mallopt(mmap_max, 0)
