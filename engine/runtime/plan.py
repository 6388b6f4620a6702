"""Choosing a run's precision, kernels, optimizer implementation and use of a CUDA graph.

Whenever a faster option is passed over, a note tells the user why.
"""

import os
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from importlib import import_module
from typing import Any

import torch

from mocofast.base.errors import UsageError
from mocofast.engine.config import AnyConfig, Config
from mocofast.engine.distributed.ranks import Ranks
from mocofast.engine.runtime.choices import (
    LEAST_FOLDED_ROWS,
    STAGES,
    Choices,
    expected_folds,
    foldable_stages,
    side_streams,
)
from mocofast.engine.runtime.hardware import Hardware, describe_device, tune_process
from mocofast.engine.runtime.passes import backbone_passes
from mocofast.kernels.check_cases import OPTIMIZER_CASES, Case, ColorCase, CropCase
from mocofast.kernels.dispatch import INTERPRETED, runs_on
from mocofast.kernels.self_check import find_faults, why_cpp_cannot_run

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


@dataclass(frozen=True)
class Runtime:
    ranks: Ranks
    dtype: torch.dtype = torch.float32  # The dtype of the activations.
    kernels: frozenset[str] = frozenset()  # The names of the kernels that run in Triton.
    named_optimizer: str = "auto"  # The value of `optim.impl`.
    cuda_graph: bool = False
    notes: tuple[str, ...] = ()  # Messages that say why a faster option was passed over.
    choices: Choices = field(default_factory=Choices)
    cpp_batch_norm: bool = False  # Whether BatchNorm uses the C++ kernel for a CPU.
    cpp_views: bool = True  # Whether crops and colours on the CPU use the C++ kernel, if it builds.
    # If the backward pass recomputes activations, the views in each part. See `recomputation.py`.
    recomputed_views: int | None = None

    @property
    def device(self) -> torch.device:
        return self.ranks.device

    @property
    def optimizer(self) -> str:
        """Return which implementation of the optimizer runs: "fused", "torch" or "apex"."""
        if self.named_optimizer != "auto":
            return self.named_optimizer
        return "fused" if self.kernels & OPTIMIZER_CASES.keys() else "torch"

    @property
    def weights_dtype(self) -> torch.dtype:
        """Return the dtype of weights, statistics and sums: fp32, even with 16-bit activations."""
        return torch.promote_types(self.dtype, torch.float32)

    def autocast(self) -> torch.autocast:
        mixed = self.dtype != self.weights_dtype
        dtype = self.dtype if mixed else None
        return torch.autocast(self.device.type, dtype, enabled=mixed, cache_enabled=False)

    def describe(self) -> dict[str, str]:
        triton = "Triton's interpreter" if INTERPRETED else "Triton"
        others = "C++ (batch_norm)" if self.cpp_batch_norm else "torch"
        return {
            "device": describe_device(self.device),
            "precision": str(self.dtype).removeprefix("torch."),
            "kernels": f"{triton} ({', '.join(sorted(self.kernels))})" if self.kernels else others,
            "choices": self.choices.describe(),
            "optimizer": self.optimizer,
            "step": "CUDA graph" if self.cuda_graph else "eager",
            "collectives": self.ranks.describe(),
        }


def require_runnable(config: Config, ranks: Ranks, hardware: Hardware) -> None:
    require_divisible(config, ranks.size)
    is_in_parts = config.images_at_a_time(ranks.size) < config.train.batch_size // ranks.size
    if is_in_parts and config.moco.method.needs_whole_batch:
        raise UsageError(
            f"In {config.moco.mechanism}, each loss depends on the whole batch, so "
            "micro-batches would change the gradient. Unset train.micro_batch_size."
        )
    if config.optim.impl == "apex" and (reason := why_no_apex(hardware)):
        raise UsageError(f"optim.impl=apex: {reason}. Or use --optim.impl auto.")


def plan_runtime(config: Config, ranks: Ranks, hardware: Hardware) -> Runtime:
    """Return the `Runtime` that pretraining would use here, if every kernel passes its check."""
    require_runnable(config, ranks, hardware)
    notes: list[str] = []
    cuda_graph = _choose_cuda_graph(config, ranks, hardware, notes)
    dtype = choose_dtype(config, hardware, notes)
    foldable = foldable_stages(config, ranks.size)
    uses = {
        "batch_norm": config.model.is_fused,
        "fold": bool(foldable),
        "info_nce": config.moco.stores_negatives,
    }
    needed = frozenset({"crop", "color", config.optim.name, *filter(uses.get, uses)})
    if config.train.fold == "always" and len(foldable) < len(STAGES):
        notes.append(
            f"Only {len(foldable)} of the {len(STAGES)} stages can be folded. A fold needs "
            f"our ResNet's bottlenecks, and BN groups of {LEAST_FOLDED_ROWS} pixels within a rank."
        )
    kernels = choose_kernels(config, hardware, needed, notes)
    can_fold = hardware.is_gpu and "fold" in kernels
    streams: dict[str, Any] = dict.fromkeys(side_streams(config, ranks.size, cuda_graph), True)
    choices = Choices(**streams).with_folded_stages(
        expected_folds(config, ranks.size, dtype, can_fold)
    )
    may_compile = hardware.is_gpu and config.train.kernels != "torch" and not INTERPRETED
    if may_compile and not config.model.is_fused:
        choices = replace(choices, backbone="compiled")
    runtime = Runtime(ranks, dtype, kernels, config.optim.impl, cuda_graph, tuple(notes), choices)
    return replace(runtime, cpp_views=config.train.kernels != "torch")


def with_choices(runtime: Runtime, choices: Choices, config: Config) -> Runtime:
    """Return the runtime with these `choices`, and without the kernels that they replace."""
    implementations = {
        "batch_norm": choices.batch_norm,
        "info_nce": choices.info_nce,
        config.optim.name: choices.optimizer,
    }
    kernels = runtime.kernels - {name for name, whose in implementations.items() if whose != "ours"}
    runtime = replace(runtime, kernels=kernels, choices=choices)
    return runtime if choices.batch_norm == "ours" else replace(runtime, cpp_batch_norm=False)


def without_faulty_kernels(runtime: Runtime, cases: Iterable[Case], config: AnyConfig) -> Runtime:
    """Self-check the Triton kernels on `cases`, and return the runtime without those that fail.

    A kernel stays only if it passes on every rank. With `train.kernels=triton`, a failure raises
    `UsageError`.
    """
    local = find_faults((c for c in cases if c.kernel in runtime.kernels), runtime.device)
    from_all_ranks = runtime.ranks.gather_objects(local)
    faults = {name: why for found in from_all_ranks for name, why in found.items()}
    notes = list(runtime.notes)
    for name, why in faults.items():
        _give_up_kernel(config, f"The Triton kernel `{name}` FAILED its self-check: {why}.", notes)
    return replace(runtime, kernels=runtime.kernels.difference(faults), notes=tuple(notes))


def with_cpp_batch_norm(runtime: Runtime, config: Config) -> Runtime:
    """Return the runtime with the C++ BatchNorm kernel for CPUs turned on, if the run can use it.

    The kernel must build, and pass its self-check, on every rank. Otherwise a note says why not.
    """
    is_wanted = config.train.kernels == "auto" and runtime.choices.batch_norm == "ours"
    if not (is_wanted and config.model.is_fused):
        return runtime
    if config.groups_span(runtime.ranks.size):
        reasons: list[str | None] = ["its BatchNorm groups cannot span the ranks"]
    else:
        reasons = runtime.ranks.gather_objects(why_cpp_cannot_run(runtime.dtype))
    if why := next(filter(None, reasons), None):
        note = f"The C++ kernel `batch_norm` is not used: {why}. A slower path runs in its place."
        return replace(runtime, notes=(*runtime.notes, note))
    return replace(runtime, cpp_batch_norm=True)


def rank_counts(config: Config) -> list[int]:
    """Return every number of ranks that can share the batch."""
    batch, group = config.train.batch_size, config.moco.bn_group_size
    # Each rank must get whole BatchNorm groups. If the batch is a single group, each rank must get
    # at least two of its images.
    least_share = 2 if group == batch else group
    shares = (share for share in range(batch, least_share - 1, -1) if batch % share == 0)
    return [batch // share for share in shares if group == batch or share % group == 0]


def require_divisible(config: Config, ranks: int) -> None:
    batch, group = config.train.batch_size, config.moco.bn_group_size
    if ranks not in (valid := rank_counts(config)):
        raise UsageError(
            f"{ranks} ranks cannot share a batch of {batch} in BN groups of {group}. Use "
            f"{', '.join(map(str, valid))} ranks, or set train.batch_size to a multiple of "
            f"{ranks * (1 if group == batch else group)}."
        )


def choose_dtype(config: AnyConfig, hardware: Hardware, notes: list[str]) -> torch.dtype:
    precision = config.train.precision
    # oneDNN leaves parts of a strided 16-bit convolution's gradient unset on a 1 x 1 input.
    size = config.data.image_size
    if isinstance(config, Config):
        size = min(each.size for each in backbone_passes(config, 1))
    shrinks_to_a_point = config.model.stem == "imagenet" and size <= 16
    if not hardware.is_gpu and shrinks_to_a_point and precision != "fp32":
        problem = "At 16 px and below, torch's 16-bit CPU convolutions give wrong gradients."
        if precision != "auto":
            raise UsageError(f"{problem} Use fp32, or larger images.")
        notes.append(f"{problem} This run computes in fp32.")
        return torch.float32
    if precision == "auto" and not hardware.has_fast_bf16:
        precision = "fp16" if hardware.is_gpu else "fp32"
        notes.append(f"This device has no bf16 instructions, so it computes in {precision}.")
    elif precision == "bf16" and hardware.is_gpu and not hardware.has_fast_bf16:
        raise UsageError("This GPU has no bf16 instructions. Use --train.precision fp16.")
    return DTYPES.get(precision, torch.bfloat16)


def choose_kernels(
    config: AnyConfig, hardware: Hardware, needed: frozenset[str], notes: list[str]
) -> frozenset[str]:
    """Return those of the `needed` kernels that will run in Triton on this hardware.

    If the hardware rules a kernel out, the reason is appended to `notes`.
    """
    wanted = config.train.kernels
    if wanted == "torch":
        return frozenset()
    if hardware.is_gpu:
        too_new = {name for name in needed if not runs_on(name, hardware.capability)}
        for name in sorted(too_new):
            _give_up_kernel(config, f"The Triton kernel `{name}` needs sm_80 or newer.", notes)
        return needed - too_new
    if wanted == "auto":
        notes.append("There is no CUDA GPU, so the Triton kernels do not run.")
        return frozenset()
    if not INTERPRETED:
        raise UsageError(
            "train.kernels=triton on a CPU needs Triton's interpreter. "
            "Set TRITON_INTERPRET=1 before Python starts."
        )
    return needed


def _give_up_kernel(config: AnyConfig, problem: str, notes: list[str]) -> None:
    if config.train.kernels == "triton":
        raise UsageError(f"{problem} Use --train.kernels auto to run without it.")
    notes.append(f"{problem} A slower path runs in its place.")


def _choose_cuda_graph(config: Config, ranks: Ranks, hardware: Hardware, notes: list[str]) -> bool:
    wanted, uses_apex = config.train.cuda_graph, config.optim.impl == "apex"
    if wanted and (uses_apex or not hardware.is_gpu):
        raise UsageError("train.cuda_graph needs a CUDA GPU, and an optim.impl other than apex.")
    if uses_apex:
        notes.append("apex reads its learning rate from the host, so the step is not a graph.")
    if wanted is None:
        wanted = hardware.is_gpu and not uses_apex and not INTERPRETED
    if wanted and ranks.connected and os.environ.get("NCCL_GRAPH_MIXING_SUPPORT") == "0":
        raise UsageError(
            "NCCL_GRAPH_MIXING_SUPPORT=0 forbids the shuffle's NCCL calls beside the graph's. "
            "Unset it, or use --train.cuda_graph false."
        )
    return wanted


def why_no_apex(hardware: Hardware) -> str | None:
    try:
        import_module("amp_C")  # Only a build with the CUDA extensions has it.
    except ImportError:
        return (
            "NVIDIA apex is not installed with its CUDA extensions. Build it from "
            "github.com/NVIDIA/apex (the `apex` on PyPI is an unrelated package)"
        )
    return None if hardware.is_gpu else "apex needs a CUDA GPU"


def loader_runtime(config: AnyConfig, ranks: Ranks) -> Runtime:
    """Return the `Runtime` for a command that only loads images and runs plain torch modules.

    Its only Triton kernels are the loader's, for crops and colours. On a GPU they are self-checked.
    """
    hardware, size = Hardware.of(ranks.device), config.data.image_size
    notes: list[str] = []
    dtype = choose_dtype(config, hardware, notes)
    kernels = choose_kernels(config, hardware, frozenset({"crop", "color"}), notes)
    runtime = Runtime(
        ranks, dtype, kernels, notes=tuple(notes), cpp_views=config.train.kernels != "torch"
    )
    if hardware.is_gpu:
        channels, kinds = config.data.channels, {False, config.augment.interpolation == "bicubic"}
        crops = [CropCase(size, is_bicubic, channels) for is_bicubic in sorted(kinds)]
        runtime = without_faulty_kernels(runtime, [*crops, ColorCase(size, channels)], config)
    tune_process(ranks.device, dtype)
    return runtime
