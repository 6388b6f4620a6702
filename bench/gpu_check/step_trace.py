"""The part of the GPU check that profiles the `v2` training step, and lists its time by kernel.

python -m mocofast.bench.gpu_check.step_trace FOLDER [CONFIG_AS_JSON]
"""

import json
import sys
from pathlib import Path

import torch

from mocofast.engine.config import Config
from mocofast.engine.distributed.ranks import Ranks, local_device
from mocofast.engine.training.batch import BatchMaker
from mocofast.engine.training.cuda_graph import step_runner
from mocofast.engine.training.step import TrainStep
from mocofast.engine.training.tuning.tuner import tuned_runtime

_STEPS = 3


def trace_step(config: Config, folder: Path) -> None:
    """Profile a few training steps, and write the trace and each kernel's time to `folder`."""
    runtime = tuned_runtime(config, Ranks(local_device()), budget_s=0)
    step = TrainStep(config, runtime, config.train.batch_size)
    make_batch = BatchMaker(config, runtime.ranks, steps_per_epoch=1)
    batch = make_batch(make_batch.random_views(), 0)
    with step_runner(step, make_batch) as run_step:
        run_step(batch)
        with torch.profiler.profile() as profiler:
            for _ in range(_STEPS):
                run_step(batch)
            step.meters.read()  # Reading the metrics waits for the last step to finish.

    clock = "self_device_time_total" if runtime.device.type == "cuda" else "self_cpu_time_total"
    table = profiler.key_averages().table(sort_by=clock, row_limit=-1, max_name_column_width=110)
    (folder / "time-by-kernel.txt").write_text(f"{_STEPS} steps\n{table}", encoding="utf-8")
    profiler.export_chrome_trace(str(folder / "trace.json.gz"))


if __name__ == "__main__":
    changes = json.loads(sys.argv[2]) if len(sys.argv) > 2 else {}
    trace_step(Config().override(changes), Path(sys.argv[1]))
