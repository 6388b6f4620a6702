"""Before the first step on a GPU: every kernel call that the run will make, checked once."""

from mocofast.engine.config import Config
from mocofast.engine.distributed.ranks import Ranks
from mocofast.engine.runtime.hardware import Hardware, tune_process
from mocofast.engine.runtime.plan import Runtime, plan_runtime, without_faulty_kernels
from mocofast.engine.training.kernel_calls import training_cases


def checked_runtime(config: Config, ranks: Ranks) -> Runtime:
    """The fastest runtime whose kernels pass on every rank. It also tunes this process."""
    runtime = plan_runtime(config, ranks, Hardware.of(ranks.device))
    if ranks.device.type == "cuda" and runtime.kernels:
        runtime = without_faulty_kernels(runtime, training_cases(config, runtime), config)
    tune_process(ranks.device, runtime.dtype)
    return runtime
