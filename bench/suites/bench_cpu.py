"""Benchmarks of CPU thread handling, using whole `fast-cpu` training runs.

Each run has its own process, and is timed both on a quiet machine and beside one busy process. To
see the effect of a container's CPU quota too, run this suite inside that container.
"""

import math
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

import pytest

from mocofast.base.container import processor_quota
from mocofast.bench.suites.meter import Case, Meter
from mocofast.data.tools.synthetic import write_patterns
from mocofast.engine.checkpoint.run_folder import RunFolder
from mocofast.engine.config import Config
from mocofast.engine.metrics.json_lines import read_rows

_RUN = "import sys; from mocofast.cli import main; sys.exit(main())"
_WITHOUT_OUR_HANDLING = (
    "import contextlib, mocofast.engine.distributed.ranks as ranks; "
    "ranks.sharing_the_cores = contextlib.nullcontext; "
)
# Each contender's program and environment.
_CONTENDERS = {
    "ours": (_RUN, {}),
    "one thread": (_RUN, {"OMP_NUM_THREADS": "1"}),
    "torch's own threads": (_WITHOUT_OUR_HANDLING + _RUN, {}),
}


@contextmanager
def _one_busy_process() -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as process:
        try:
            yield
        finally:
            process.kill()


def _seconds_a_step(contender: str, images: Path, run: Path, epochs: int, batch: int) -> float:
    """Run one `fast-cpu` pretraining job in a subprocess, and return its mean seconds per step.

    The mean comes from the run's own metrics. It covers all resolutions, and leaves out start-up.
    """
    program, variables = _CONTENDERS[contender]
    inherited = {name: value for name, value in os.environ.items() if "_NUM_THREADS" not in name}
    keys = {"data.path": images, "out": run, "train.epochs": epochs, "train.batch_size": batch}
    words = ["pretrain", "--preset=fast-cpu", *(f"--{key}={value}" for key, value in keys.items())]
    command = [sys.executable, "-c", program, *words]
    subprocess.run(command, env=inherited | variables, check=True, capture_output=True)
    seconds, steps = 0.0, 0
    for row in read_rows(RunFolder(run).metrics):
        seconds += (row["step"] - steps) * batch / row["images_per_s"]
        steps = row["step"]
    return seconds / steps


@pytest.mark.parametrize("machine", ["quiet", "busy"])
def bench_threads(meter: Meter, machine: str, tmp_path: Path) -> None:
    """Time `fast-cpu` runs with our thread handling, with one thread, and with torch's default.

    The three take turns, since the machine's speed can drift by more than they differ.
    """
    if meter.on_gpu or meter.quick:
        pytest.skip("it is for a CPU, and takes some minutes")
    batch = Config.preset("fast-cpu").train.batch_size
    images = write_patterns(tmp_path / "images", 16 * batch, (32, 32), seed=0)
    seconds: dict[str, list[float]] = {contender: [] for contender in _CONTENDERS}
    with _one_busy_process() if machine == "busy" else nullcontext():
        for turn in range(3):
            for number, contender in enumerate(_CONTENDERS):
                run = tmp_path / f"{turn}-{number}"
                seconds[contender].append(_seconds_a_step(contender, images, run, 4, batch))
    name = "fast-cpu, " + ("beside one busy process" if machine == "busy" else "quiet machine")
    if math.isfinite(quota := processor_quota()):
        name += f", a quota of {quota:g} cores"
    for contender, rounds in seconds.items():
        meter.record(Case("threads", name, images=batch, variant=machine), contender, rounds)
