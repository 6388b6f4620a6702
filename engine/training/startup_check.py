"""Checks before the first step: of a compiled backbone, and on a GPU of every kernel call."""

from dataclasses import replace

from mocofast.engine.config import Config
from mocofast.engine.distributed.ranks import Ranks
from mocofast.engine.runtime.hardware import Hardware, tune_process
from mocofast.engine.runtime.plan import (
    Runtime,
    plan_runtime,
    with_cpp_batch_norm,
    without_faulty_kernels,
)
from mocofast.engine.runtime.recomputation import with_recomputation
from mocofast.engine.training.backbone_check import with_checked_backbone
from mocofast.engine.training.kernel_calls import training_cases
from mocofast.kernels.warm_up import compile_ahead


def checked_runtime(config: Config, ranks: Ranks, planned: Runtime | None = None) -> Runtime:
    """Return a runtime with only the kernels and compiled code that pass their checks on all ranks.

    It starts from `planned`, if given. It also sets process-wide options for speed, such as cuDNN's
    benchmark mode.
    """
    runtime = planned or plan_runtime(config, ranks, Hardware.of(ranks.device))
    if ranks.device.type == "cuda" and runtime.kernels:
        runtime = _without_faults(runtime, config)
    if ranks.device.type == "cpu":
        runtime = with_cpp_batch_norm(runtime, config)
    tune_process(ranks.device, runtime.dtype)
    return with_checked_backbone(with_recomputation(runtime, config), config)


def _without_faults(runtime: Runtime, config: Config) -> Runtime:
    cases = [case for case in training_cases(config, runtime) if case.kernel in runtime.kernels]
    compile_ahead(cases, runtime.device)
    passed = without_faulty_kernels(runtime, cases, config)
    if "fold" not in runtime.kernels - passed.kernels:
        return passed
    if config.train.fold == "auto":
        passed = replace(passed, choices=passed.choices.with_folded_stages(()))
    # Without the fold, BatchNorm's kernels get other calls, which must be checked too.
    return _without_faults(passed, config)
