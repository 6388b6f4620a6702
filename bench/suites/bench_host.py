"""A benchmark of the CPU time that the training process itself spends on each batch.

If that time exceeds a GPU's step, the GPU has to wait. Only Python's threads are counted, since
they share the GIL. The workers, DALI's own threads and the device all run in parallel with them.
"""

import threading
import time
from collections.abc import Generator, Iterator
from contextlib import closing
from itertools import count, islice, pairwise

import pytest
import torch

from mocofast.bench.endless import endless_plans
from mocofast.bench.suites.bench_data import PillowPipeline
from mocofast.bench.suites.meter import Case, Meter, at_sizes
from mocofast.data.backends.choice import why_unavailable
from mocofast.data.parallel.process_pool import map_in_processes
from mocofast.data.source import Source
from mocofast.data.transfer import upload
from mocofast.engine.config import Config
from mocofast.engine.distributed.ranks import Ranks
from mocofast.engine.inputs import make_loader
from mocofast.engine.training.batch import BatchMaker


def _python_seconds() -> float:
    """Return the total CPU time that this process's live Python threads have used."""
    clocks = (time.pthread_getcpuclockid(t.ident) for t in threading.enumerate() if t.ident)
    return sum(map(time.clock_gettime, clocks))


def _seconds_per_batch(batches: Iterator[object], rounds: int, per_round: int) -> list[float]:
    readings = []
    for _ in range(1 + rounds):  # The first round only starts the workers.
        for _ in islice(batches, per_round):
            pass
        readings.append(_python_seconds())
    return [(after - before) / per_round for before, after in pairwise(readings)]


@pytest.fixture
def one_torch_thread() -> Iterator[None]:
    """Limit torch to one CPU thread during the benchmark, as torchrun does.

    With more, the main thread would spin while it waits for the others, which counts as CPU time.
    """
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.mark.usefixtures("one_torch_thread")
@pytest.mark.parametrize("contender", ["ours", "paper"])
@at_sizes("N", gpu=[(32,), (256,)], quick=[(32,)])
def bench_host(meter: Meter, images: Source, contender: str) -> None:
    """Measure the training process's CPU time to turn a step number into a shuffled batch.

    In the "paper" baseline, that process only receives finished pixels from its workers.
    """
    batch = meter.sizes["N"]
    config = Config().override({"train.batch_size": batch})
    if not meter.on_gpu:
        if reason := why_unavailable("dali", meter.device):
            pytest.skip(reason)
        # On a CPU, DALI gets whole files and the same pipeline as on a GPU. The views are tiny and
        # have no colour augmentation, which leaves out the work on pixels that the GPU would do.
        data = {"backend": "dali", "image_size": 8}
        config = config.override(
            {"data": data, "augment": {"jitter_p": 0, "grey_p": 0, "blur_p": 0}}
        )
    plan_of, loader = (
        endless_plans(config, images, Ranks(meter.device)),
        make_loader(images, config.data, meter.runtime),
    )

    source: Generator[object, None, None]
    batches: Iterator[object]
    if contender == "ours":
        source = views = loader.stream(plan_of, count())
        batches = BatchMaker(config, Ranks(meter.device), steps_per_epoch=1).stream(views, first=0)
    else:
        pillow, workers = PillowPipeline(images, config.data.image_size), loader.settings.workers
        source = pixels = map_in_processes(
            lambda step: pillow.load(plan_of(step)), count(), workers
        )
        batches = (upload(each, meter.device) for each in pixels)
    with closing(source):
        per_round = max(1, meter.size(gpu=1024, cpu=512, quick=32) // batch)
        seconds = _seconds_per_batch(batches, meter.size(9, 9, 3), per_round)
    meter.record(Case("host", f"{batch} images"), contender, seconds)
