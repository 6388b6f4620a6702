"""Benchmarks of the whole training step, and of the whole job.

The step runs on images that are already on the device. The job also loads them from files.
"""

import math
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from itertools import count
from typing import Any

import pytest

from mocofast.bench.endless import endless_plans
from mocofast.bench.suites.baselines import StockStep, group_size
from mocofast.bench.suites.lightly_baseline import LightlyStep, lightly_batches
from mocofast.bench.suites.meter import Case, Meter, at_sizes, each_in_turn
from mocofast.bench.suites.v3_baseline import StockV3Step
from mocofast.bench.sweep import precision_of
from mocofast.bench.timing import Work, seconds_per_call
from mocofast.data.backends.choice import choose_loader
from mocofast.data.loader import Loader
from mocofast.data.source import Source
from mocofast.engine.config import Config
from mocofast.engine.distributed.ranks import Ranks
from mocofast.engine.inputs import make_loader
from mocofast.engine.runtime.plan import Runtime
from mocofast.engine.training.batch import BatchMaker
from mocofast.engine.training.cuda_graph import step_runner
from mocofast.engine.training.startup_check import checked_runtime
from mocofast.engine.training.step import TrainStep
from mocofast.engine.training.tuning.tuner import tuned_runtime

# The FLOPs and bytes per image of a `v2` step, for the roofline. The bytes assume that all
# BatchNorm is fused into the convolutions.
_V2_FLOPS, _V2_BYTES = 8.32e12 / 256, 64e9 / 256
_FOLDS = {
    "ours": "auto",
    "ours, untuned": "auto",
    "ours, folded": "always",
    "ours, unfolded": "never",
}
_AUTOTUNED = "tuned, whole-batch BN, max-autotune"


def step_setting(meter: Meter, component: str) -> tuple[Config, Runtime, Case]:
    """Return the config, the single-rank runtime and the `Case` for a ResNet step benchmark."""
    batch, side = meter.sizes["N"], meter.sizes["H"]
    keys = {
        "model.arch": "resnet18" if meter.quick else "resnet50",
        "train.batch_size": batch,
        "data.image_size": side,
        # On a CPU, a batch of 32 has two BatchNorm groups, so that their cost is measured.
        "moco.bn_group_size": group_size(batch, 32 if meter.on_gpu else 16),
        "train.precision": precision_of(meter.sizes),
    }
    config = Config().override(keys)
    name = f"{config.model.arch} {side} px, batch {batch}"
    counted = 0 if meter.quick else batch * (side / 224) ** 2
    case = Case(component, name, counted * _V2_BYTES, counted * _V2_FLOPS, images=batch)
    return config, replace(meter.runtime, ranks=Ranks(meter.device)), case


def _our_runtime(meter: Meter, config: Config, tuned: bool = True) -> Runtime:
    """Return the runtime for our step, with the tuner's final choices as in a real run.

    If `tuned` is false, return it with the default choices that the tuner starts from.
    """
    if meter.strict:
        config = config.override({"train.kernels": "triton", "train.cuda_graph": True})
    ranks = Ranks(meter.device)
    return tuned_runtime(config, ranks, math.inf) if tuned else checked_runtime(config, ranks)


def _our_step(config: Config, runtime: Runtime) -> Work:
    """Return a function that runs our training step on a fixed random batch.

    Like the baselines, it shuffles the key images on the device, always in the same order.
    """
    step = TrainStep(config, runtime, config.train.batch_size)
    make_batch = BatchMaker(config, runtime.ranks, steps_per_epoch=1)
    batch = make_batch(make_batch.random_views(), 0)
    order = batch.unshuffle.argsort()
    if not config.moco.shuffles:
        return partial(step, batch)
    return lambda: step(batch._replace(keys=batch.keys[order]))


def _stock_step(meter: Meter, config: Config, runtime: Runtime, contender: str) -> Work:
    has_our_groups = contender in ("paper", "tuned")
    groups = config.train.batch_size // config.moco.bn_group_size if has_our_groups else 1
    mode = "max-autotune-no-cudagraphs" if contender == _AUTOTUNED else "default"
    compile = partial(meter.compile, mode=mode) if contender.startswith("tuned") else None
    return StockStep(config, runtime, groups, as_in_paper=contender == "paper", compile=compile)


@pytest.mark.parametrize(
    "contender", [*_FOLDS, "eager", "tuned, whole-batch BN", "tuned", "paper", _AUTOTUNED]
)
@at_sizes("N H dtype", gpu=[(256, 224), (32, 224)], cpu=[(32, 224)], quick=[(32, 32)])
def bench_step(request: pytest.FixtureRequest, meter: Meter, contender: str) -> None:
    if contender == _AUTOTUNED and "autotune" not in request.config.getoption("keyword"):
        pytest.skip("it compiles for many minutes, so it runs only if it is selected")
    config, runtime, case = step_setting(meter, "step")
    if contender == "tuned" and config.train.batch_size == config.moco.bn_group_size:
        pytest.skip("one group is whole-batch BN")
    facts: dict[str, Any] = {}
    if contender in _FOLDS:
        if contender == "ours, untuned" and not meter.on_gpu:
            pytest.skip("a run on a CPU does not tune itself")
        if "folded" in contender and not config.model.has_bottlenecks:
            pytest.skip("there is nothing to fold")
        config = config.override({"train.fold": _FOLDS[contender]})
        runtime = _our_runtime(meter, config, tuned=contender == "ours")
        work, facts = _our_step(config, runtime), {"choices": runtime.choices.describe()}
    else:
        work = _stock_step(meter, config, runtime, contender)
    _time_step(meter, case, contender, work, **facts)


def _time_step(meter: Meter, case: Case, contender: str, work: Work, **facts: Any) -> None:
    if meter.on_gpu:
        work()  # Warm up first, so that compiling and autotuning do not set the peak memory.
    memory = meter.memory(work)
    with meter.graph_unless_eager(contender, work) as timed:
        meter.time(case, contender, timed, calls=1, **memory, **facts)


@pytest.mark.parametrize("contender", ["ours", "eager", "tuned", "paper"])
@at_sizes("N H dtype", gpu=[(128, 224)], cpu=[(16, 224)], quick=[(4, 32)])
def bench_vit(meter: Meter, contender: str) -> None:
    """Time a MoCo v3 ViT-S step, by default on one rank's share of the authors' 32-GPU batch."""
    batch, size = meter.sizes["N"], meter.sizes["H"]
    constant_rates = {"optim.warmup_epochs": 0, "optim.scale_lr": False}
    sizes = {"train.batch_size": batch, "data.image_size": size}
    sizes["train.precision"] = precision_of(meter.sizes)
    config = Config.preset("v3-vit-s").override(constant_rates | sizes)
    runtime = _our_runtime(meter, config)
    work: Work
    if contender == "ours":
        work = _our_step(config, runtime)
    else:
        compile = meter.compile if contender == "tuned" else None
        work = StockV3Step(config, runtime, as_in_paper=contender == "paper", compile=compile)
    case = Case("step", f"v3, vit_small {size} px, batch {batch}", images=batch, variant="ViT")
    _time_step(meter, case, contender, work)


_job_sizes = at_sizes("N H dtype", gpu=[(256, 224)], cpu=[(32, 224)], quick=[(32, 32)])


@contextmanager
def _our_job(meter: Meter, config: Config, images: Source) -> Iterator[tuple[Work, Loader]]:
    """Yield a function that loads the next batch from `images` and trains on it, and its loader."""
    data, runtime = config.data, _our_runtime(meter, config)
    if meter.strict:  # A backend that is asked for by name is never replaced by a slower one.
        data = replace(data, backend=choose_loader(data, meter.device).backend)
    loader = make_loader(images, data, meter.runtime)
    step = TrainStep(config, runtime, len(images))
    make_batch = BatchMaker(config, runtime.ranks, steps_per_epoch=1)
    views = loader.stream(endless_plans(config, images, Ranks(meter.device)), count())
    with step_runner(step, make_batch) as run_step, closing(views):
        batches = make_batch.stream(views, first=0)
        yield lambda: run_step(next(batches)[0]), loader


@pytest.mark.parametrize("contender", ["ours", "eager"])
@_job_sizes
def bench_job(meter: Meter, contender: str, images: Source) -> None:
    """Time our whole training job, including loading and augmenting real files.

    The baseline is a stock step on images that are already on the device, so it pays no loading.
    """
    config, runtime, case = step_setting(meter, "job from files")
    if contender != "ours":
        meter.time(case, contender, _stock_step(meter, config, runtime, contender))
        return
    with _our_job(meter, config, images) as (step, loader):
        # A round takes more batches than the workers can have prefetched.
        steps = 2 * loader.settings.workers if meter.on_gpu else 1
        described = loader.settings.describe()
        meter.time(case, contender, each_in_turn([step] * steps), steps, loader=described)


@_job_sizes
def bench_job_beside_lightly(meter: Meter, images: Source) -> None:
    """Time our whole training job and lightly's, both loading real files.

    Their rounds alternate, since the machine's speed can drift by more than the two differ.
    """
    config, _, case = step_setting(meter, "job from files")
    case = replace(case, name=f"{case.name}, beside lightly", variant="beside lightly")
    workers = choose_loader(replace(config.data, backend="cpu"), meter.device).workers
    # On a CPU, torch.compile would slow lightly's step down.
    theirs = LightlyStep(config, meter.runtime, meter.compile if meter.on_gpu else lambda f: f)
    # Each loader prefetches during the other job's round, so a round must take far more batches
    # than can be prefetched.
    steps, their_seconds = 20 * workers if meter.on_gpu else 1, []
    with (
        closing(lightly_batches(images, config, workers, meter.device)) as batches,
        _our_job(meter, config, images) as (ours, _),
    ):

        def their_round() -> None:
            their_seconds.append(seconds_per_call(lambda: theirs(next(batches)), steps, warm_up=0))

        seconds = meter.rounds(case, each_in_turn([ours] * steps), steps, before=their_round)
    meter.record(case, "ours", seconds)
    meter.record(case, "lightly", their_seconds[-len(seconds) :])
