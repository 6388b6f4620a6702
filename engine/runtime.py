"""How a run uses its hardware: precision, kernels, optimizer and graph, and why not faster."""

import ctypes
from dataclasses import dataclass
from importlib import import_module

import torch

from mocofast.engine.config import Config, Precision
from mocofast.engine.ranks import Ranks
from mocofast.errors import UsageError
from mocofast.kernels.dispatch import INTERPRETED, KERNELS
from mocofast.kernels.self_check import find_faults

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
_PRETRAINING_KERNELS = frozenset(KERNELS) - {"ema"}  # Its work is part of the `sgd` kernel.


@dataclass(frozen=True)
class Runtime:
    ranks: Ranks
    dtype: torch.dtype = torch.float32
    kernels: frozenset[str] = frozenset()
    optimizer: str = "torch"
    cuda_graph: bool = False
    notes: tuple[str, ...] = ()

    @property
    def device(self) -> torch.device:
        return self.ranks.device

    @property
    def master_dtype(self) -> torch.dtype:
        return torch.promote_types(self.dtype, torch.float32)

    def autocast(self) -> torch.autocast:
        mixed = self.dtype != self.master_dtype
        dtype = self.dtype if mixed else None
        return torch.autocast(self.device.type, dtype, enabled=mixed, cache_enabled=False)

    def describe(self) -> dict[str, str]:
        triton = "Triton's interpreter" if INTERPRETED else "Triton"
        return {
            "device": describe_device(self.device),
            "precision": str(self.dtype).removeprefix("torch."),
            "kernels": f"{triton} ({', '.join(sorted(self.kernels))})" if self.kernels else "torch",
            "optimizer": self.optimizer,
            "step": "CUDA graph" if self.cuda_graph else "eager",
            "collectives": self.ranks.describe(),
        }


def describe_device(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    capability = torch.backends.cpu.get_cpu_capability()
    return f"CPU ({capability}, {torch.get_num_threads()} threads)"


def has_fast_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return bool(torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported())


def choose_dtype(precision: Precision, device: torch.device, notes: list[str]) -> torch.dtype:
    on_gpu = device.type == "cuda"
    if precision == "auto" and not has_fast_bf16(device):
        precision = "fp16" if on_gpu else "fp32"
        notes.append(f"This device has no bf16 instructions, so it computes in {precision}.")
    elif precision == "bf16" and on_gpu and not has_fast_bf16(device):
        raise UsageError("This GPU has no bf16 instructions. Use --train.precision fp16.")
    return DTYPES.get(precision, torch.bfloat16)


def choose_training_dtype(config: Config, device: torch.device, notes: list[str]) -> torch.dtype:
    """oneDNN leaves parts of a strided 16-bit convolution's gradient unset on a 1 x 1 input."""
    precision = config.train.precision
    shrinks_to_a_point = config.model.stem == "imagenet" and config.data.image_size <= 16
    if device.type == "cpu" and shrinks_to_a_point and precision != "fp32":
        problem = "At 16 px and below, torch's 16-bit CPU convolutions give wrong gradients."
        if precision != "auto":
            raise UsageError(f"{problem} Use fp32, or larger images.")
        notes.append(f"{problem} This run computes in fp32.")
        precision = "fp32"
    return choose_dtype(precision, device, notes)


def choose_kernels(
    wanted: str, dtype: torch.dtype, ranks: Ranks, notes: list[str]
) -> frozenset[str]:
    if wanted == "torch":
        return frozenset()
    if ranks.device.type != "cuda":
        if wanted == "auto":
            notes.append("There is no CUDA GPU, so the kernels' torch definitions run.")
            return frozenset()
        if not INTERPRETED:
            raise UsageError(
                "train.kernels=triton on a CPU needs Triton's interpreter. "
                "Set TRITON_INTERPRET=1 before Python starts."
            )
        return _PRETRAINING_KERNELS
    return checked_kernels(wanted, dtype, ranks, notes)


def checked_kernels(
    wanted: str, dtype: torch.dtype, ranks: Ranks, notes: list[str]
) -> frozenset[str]:
    """The kernels that pass the self-check on every rank."""
    local = find_faults(sorted(_PRETRAINING_KERNELS), ranks.device, dtype)
    faults = {name: why for found in ranks.gather_objects(local) for name, why in found.items()}
    for name, why in faults.items():
        problem = f"The Triton kernel `{name}` FAILED its self-check: {why}."
        if wanted == "triton":
            raise UsageError(f"{problem} Use --train.kernels auto to run without it.")
        notes.append(f"{problem} Its slower torch definition runs instead.")
    return _PRETRAINING_KERNELS - faults.keys()


def why_no_apex(device: torch.device) -> str | None:
    try:
        import_module("amp_C")  # Only a build with the CUDA extensions has it.
    except ImportError:
        return (
            "NVIDIA apex is not installed with its CUDA extensions. Build it from "
            "github.com/NVIDIA/apex (the `apex` on PyPI is an unrelated package)"
        )
    return None if device.type == "cuda" else "apex needs a CUDA GPU"


def tune_process(device: torch.device) -> None:
    if device.type == "cuda":
        torch.backends.cudnn.benchmark = True
        return
    # glibc hands large tensors back to the kernel, and every step then faults them in again.
    mallopt, trim_threshold, mmap_max = ctypes.CDLL(None).mallopt, -1, -4
    mallopt(trim_threshold, -1)
    mallopt(mmap_max, 0)


def require_divisible(config: Config, ranks: int) -> None:
    batch, group = config.train.batch_size, config.moco.bn_group_size
    if ranks < 1 or batch // group % ranks:
        valid = [str(n) for n in range(1, batch // group + 1) if batch // group % n == 0]
        raise UsageError(
            f"{ranks} ranks cannot share a batch of {batch} in BN groups of {group}. Use "
            f"{', '.join(valid)} ranks, or change train.batch_size or moco.bn_group_size."
        )


def choose_runtime(config: Config, ranks: Ranks) -> Runtime:
    require_divisible(config, ranks.size)
    device = ranks.device
    optimizer = config.optim.impl
    if optimizer == "apex" and (reason := why_no_apex(device)):
        raise UsageError(f"optim.impl=apex: {reason}. Or use --optim.impl auto.")
    capturable = device.type == "cuda" and optimizer != "apex"
    if config.train.cuda_graph and not capturable:
        raise UsageError("train.cuda_graph needs a CUDA GPU, and an optim.impl other than apex.")

    notes: list[str] = []
    if optimizer == "apex":
        notes.append("apex reads its learning rate from the host, so the step is not a graph.")
    dtype = choose_training_dtype(config, device, notes)
    kernels = choose_kernels(config.train.kernels, dtype, ranks, notes)
    if optimizer == "auto":
        optimizer = "fused" if "sgd" in kernels else "torch"
    tune_process(device)
    cuda_graph = capturable and config.train.cuda_graph is not False
    return Runtime(ranks, dtype, kernels, optimizer, cuda_graph, tuple(notes))
