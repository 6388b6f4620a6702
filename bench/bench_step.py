"""The whole step on device-resident images, and the whole job from files."""

from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from itertools import count, islice

import pytest

from mocofast.bench.baselines import StockStep
from mocofast.bench.endless import endless_plans
from mocofast.bench.meter import CONTENDERS, Case, Meter
from mocofast.bench.timing import Work
from mocofast.data.index import Index
from mocofast.data.self_check import open_loader
from mocofast.engine.batch import BatchMaker
from mocofast.engine.config import Config
from mocofast.engine.cuda_graph import step_runner
from mocofast.engine.ranks import Ranks
from mocofast.engine.runtime import Runtime
from mocofast.engine.step import TrainStep

# Counted for v2: an image's FLOP, and its bytes with BN, add and ReLU fused.
_V2_FLOPS, _V2_BYTES = 8.32e12 / 256, 113e9 / 256


def _setting(meter: Meter, component: str, batch: int) -> tuple[Config, Runtime, Case]:
    # On a CPU a batch of 32 still has two groups, so that grouping is paid for.
    group = 32 if meter.on_gpu else 16
    config = Config().override({"train.batch_size": batch, "moco.bn_group_size": group})
    if meter.quick:
        config = config.override({"model.arch": "resnet18", "data.image_size": 32})
    name = f"{config.model.arch} {config.data.image_size} px, batch {batch}"
    counted = 0 if meter.quick else batch
    alone = replace(meter.runtime, ranks=Ranks(meter.device))
    return (
        config,
        alone,
        Case(component, name, counted * _V2_BYTES, counted * _V2_FLOPS, images=batch),
    )


def _stock_step(meter: Meter, config: Config, runtime: Runtime, contender: str) -> Work:
    groups = 1 if "whole" in contender else config.train.batch_size // config.moco.bn_group_size
    return StockStep(config, runtime, groups, None if contender == "paper" else meter.compile)


@pytest.mark.parametrize("contender", [*CONTENDERS, "tuned, whole-batch BN"])
@pytest.mark.parametrize("batch", [256, 32], ids=["batch256", "batch32"])
def bench_step(meter: Meter, contender: str, batch: int) -> None:
    if batch > 32 and not meter.on_gpu:
        pytest.skip("too slow for a CPU")
    config, runtime, case = _setting(meter, "step", batch)
    if contender == "tuned" and batch == config.moco.bn_group_size:
        pytest.skip("one group is whole-batch BN")
    if contender == "ours":
        step, make_batch = TrainStep(config, runtime, batch), BatchMaker(config, runtime.ranks, 1)
        views = make_batch.noise()
        inputs = make_batch(views, 0)
        work: Work = partial(step, inputs)
    else:
        work = _stock_step(meter, config, runtime, contender)
    if meter.on_gpu:
        work()
    memory = meter.memory(work)
    with meter.graph_unless_eager(contender, work) as timed:

        def shuffle_and_step() -> None:
            make_batch(views, 0)  # The baselines shuffle inside their step.
            timed()

        meter.time(case, contender, shuffle_and_step if contender == "ours" else timed, 1, **memory)


@pytest.mark.parametrize("contender", ["ours", "paper"])
def bench_job(meter: Meter, contender: str, images: Index) -> None:
    """Ours loads and augments real files too. The paper's step gets its images for free."""
    config, runtime, case = _setting(meter, "job from files", 256 if meter.on_gpu else 32)
    if contender == "paper":
        meter.time(case, contender, _stock_step(meter, config, runtime, contender))
        return
    step, make_batch = TrainStep(config, runtime, len(images)), BatchMaker(config, runtime.ranks, 1)
    loader = open_loader(images, config.data, meter.device)
    # A round outlasts what the workers can have loaded ahead.
    steps = 2 * (loader.config.workers or 1) if meter.on_gpu else 1
    with ExitStack() as stack:
        run = stack.enter_context(step_runner(step, make_batch))
        views = stack.enter_context(
            closing(loader.stream(endless_plans(config, len(images)), count()))
        )
        batches = make_batch.stream(views, first=0)

        def work() -> None:
            for batch, _ in islice(batches, steps):
                run(batch)

        meter.time(case, contender, work, calls=steps)
