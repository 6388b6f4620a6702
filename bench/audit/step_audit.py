"""The `bench audit` command, which counts the costs of a training step without a GPU.

It runs the real step on fake tensors and a fake process group, and counts kernel launches, memory
traffic, FLOPs, collectives and host synchronisations.
"""

import gc
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from typing import Any

import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.testing._internal.distributed.fake_pg import FakeStore

from mocofast.base.errors import UsageError
from mocofast.bench.audit.live_memory import LiveMemory
from mocofast.bench.audit.machine_code import Variant, inspect_variants, variants_of
from mocofast.bench.audit.trace import Trace, tracing
from mocofast.engine.config import Config
from mocofast.engine.distributed.ranks import Ranks
from mocofast.engine.inputs import view_groups
from mocofast.engine.models.encoder import Encoder
from mocofast.engine.runtime.hardware import H100
from mocofast.engine.runtime.plan import plan_runtime, require_divisible
from mocofast.engine.training.batch import BatchMaker
from mocofast.engine.training.kernel_calls import training_cases
from mocofast.engine.training.settings import config_as_in_pretrain
from mocofast.engine.training.step import TrainStep
from mocofast.kernels.color import apply_color
from mocofast.kernels.color_reference import PROGRAM_LENGTH
from mocofast.kernels.crop import crop_and_resize
from mocofast.kernels.ema import launch_ema
from mocofast.kernels.launch import Launch, observe_launches
from mocofast.kernels.warm_up import launches_of

_IMAGENET_SAMPLES = 1_281_167  # The dataset's size affects only the size of a memory bank.
_NOTABLE_SHARE = 0.01  # A kernel matters if it moves more than this share of a step's bytes.
_H100_BYTES_PER_S, _H100_FLOPS = 3.35e12, 989e12
_META = torch.device("meta")


@contextmanager
def _fake_ranks(size: int) -> Iterator[Ranks]:
    if size > 1:
        dist.init_process_group("fake", rank=0, world_size=size, store=FakeStore())
    try:
        yield Ranks(torch.device("cpu"), 0, size, connected=size > 1)
    finally:
        if size > 1:
            dist.destroy_process_group()


def trace_step(config: Config, world_size: int) -> tuple[Trace, Trace]:
    """Run rank 0's key shuffle and training step on fake tensors, and return a trace of each.

    The step uses the implementations that we expect the tuner to choose on an H100.
    """
    require_divisible(config, world_size)
    if config.optim.impl == "apex":
        raise UsageError("apex cannot run on fake tensors. Audit another optim.impl.")
    # timm reads tensors' values as it builds a model, and fake ones have none.
    encoder = None if config.model.resnet else Encoder(config)
    fake_tensors = FakeTensorMode(allow_non_fake_inputs=True)
    with _fake_ranks(world_size) as ranks, fake_tensors, LiveMemory() as memory:
        runtime = plan_runtime(config, ranks, H100)
        # torch.compile's kernels cannot be counted here, so a compiled backbone is counted unfused.
        # Side streams need a GPU and change no count, so they are turned off.
        counted = replace(
            runtime.choices, backbone="torch", key_stream=False, gradient_stream=False
        )
        runtime = replace(runtime, choices=counted)
        step = TrainStep(config, runtime, _IMAGENET_SAMPLES, encoder)
        make_batch = BatchMaker(config, ranks, steps_per_epoch=1)
        views = make_batch.random_views()
        with tracing() as shuffle:
            batch = make_batch(views, 0)
        gc.collect()  # Free the garbage from building the step, so that it is not in the peak.
        memory.peak = memory.live
        with tracing() as trace:
            step(batch)
        trace.peak_bytes = memory.peak
    return shuffle, trace


def _loader_launches(config: Config) -> list[Launch]:
    """Return the Triton launches with which the data loader crops and colours the views."""
    launches: list[Launch] = []
    with torch.device("meta"), observe_launches(launches.append):
        pixels, windows = torch.empty(1024, dtype=torch.uint8), torch.empty(2, 7, dtype=torch.int64)
        for group in view_groups(config):
            views = crop_and_resize(
                pixels, windows, group.size, True, group.is_bicubic, config.data.channels
            )
            apply_color(views, torch.empty(2, PROGRAM_LENGTH), in_triton=True)
    return launches


def _ema_launches(config: Config) -> list[Launch]:
    """Return the launch of the standalone momentum-update (EMA) kernel.

    Users call that kernel in their own training loops. Our own step fuses the update into the
    optimizer's kernel, so a trace of the step does not include it.
    """
    launches: list[Launch] = []
    with observe_launches(launches.append):
        launch_ema(torch.empty(2, 3, dtype=torch.int64, device="meta"), config.moco.momentum)
    return launches


def unchecked_variants(config: Config, world_size: int, variants: Iterable[Variant]) -> list[str]:
    """Return the names of the kernel `variants` that this config's start-up check does not run."""
    runtime = plan_runtime(config, Ranks(_META, size=world_size), H100)
    cases = training_cases(config, runtime)
    checked = launches_of(case for case in cases if case.kernel in runtime.kernels)
    return sorted(map(str, set(variants) - variants_of(checked).keys()))


def low_occupancy_kernels(compiled: list[dict[str, Any]], step_gb: float) -> list[str]:
    """Return the names of the heavily used kernel variants that fit under two blocks on an SM.

    A variant is heavily used if it moves over 1% of `step_gb`, the step's whole memory traffic.
    """
    return [
        f"{each['arch']}: {each['variant']}"
        for each in compiled
        if each["blocks_per_sm"] < 2 and each["gb"] > _NOTABLE_SHARE * step_gb
    ]


def audit(config: Config, world_size: int, architectures: list[int]) -> dict[str, Any]:
    """Audit one training step at each resolution of the run, and return the report.

    The top-level figures are those of the last resolution, and `sizes` has those of each one. The
    faults (host synchronisations, and spilling, low-occupancy or unchecked kernels) are totalled
    over all resolutions.
    """
    config = config_as_in_pretrain(config, Ranks(torch.device("cpu")))
    sizes = [_of_one_size(config.at_size(n), world_size, architectures) for n in config.view_sizes]
    faults = "spilling_kernels", "low_occupancy_kernels", "unchecked_variants"
    return sizes[-1] | {
        "host_syncs": sum(each["host_syncs"] for each in sizes),
        **{key: list(dict.fromkeys(n for each in sizes for n in each[key])) for key in faults},
        "sizes": sizes,
    }


def _loader_must_deliver(config: Config, world_size: int, step: Trace) -> float:
    """Return the images per second that one rank would consume at an H100's stated peak speed.

    No real step reaches NVIDIA's stated bandwidth and FLOP/s, so a loader that is this fast always
    keeps up.
    """
    seconds = max(step.moved.total() / _H100_BYTES_PER_S, step.flops.total() / _H100_FLOPS)
    return config.train.batch_size / world_size / seconds


def _of_one_size(config: Config, world_size: int, architectures: list[int]) -> dict[str, Any]:
    """Return the audit's report for a config with one fixed image resolution."""
    shuffle, step = trace_step(config, world_size)
    trained_with = step.variants | variants_of(_loader_launches(config)) if step.variants else {}
    variants = trained_with | variants_of(_ema_launches(config)) if step.variants else {}
    compiled = inspect_variants(variants, architectures) if architectures else []
    compiled = [each | {"gb": step.moved_by_variant[each["variant"]] / 1e9} for each in compiled]
    return {
        "world_size": world_size,
        "image_size": config.view_size,
        "images_per_rank": config.train.batch_size // world_size,
        "host_syncs": len(shuffle.host_waits + step.host_waits),
        "launches": step.launches.total(),
        "memory_gb": step.moved.total() / 1e9,
        "tflop": step.flops.total() / 1e12,
        "loader_images_per_s": _loader_must_deliver(config, world_size, step),
        "peak_memory_gb": step.peak_bytes / 1e9,
        "choices": asdict(plan_runtime(config, Ranks(_META, size=world_size), H100).choices),
        "shuffle_mb_per_rank": shuffle.received_images / 1e6,
        "spilling_kernels": sorted({each["kernel"] for each in compiled if each["spill_bytes"]}),
        "low_occupancy_kernels": low_occupancy_kernels(compiled, step.moved.total() / 1e9),
        "unchecked_variants": unchecked_variants(config, world_size, trained_with),
        "operations": [
            {
                "name": name,
                "launches": step.launches[name],
                "gb": moved / 1e9,
                "gflop": step.flops[name] / 1e9,
            }
            for name, moved in step.moved.most_common()
        ],
        "collectives": [
            {"name": name, "mb": size / 1e6}
            for name, size in shuffle.collectives + step.collectives
        ],
        "kernels": compiled,
    }
