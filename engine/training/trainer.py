"""`pretrain`: checks the input, assembles a run's parts, and hands them to the loop."""

from contextlib import ExitStack, closing
from dataclasses import asdict, dataclass
from functools import partial

import torch

from mocofast.data.backends.choice import resolve
from mocofast.data.sampling.sampler import Sampler
from mocofast.data.self_check import open_loader
from mocofast.data.sources.index import Index, resolve_source
from mocofast.engine.checkpoint.files import CheckpointWriter
from mocofast.engine.checkpoint.pretrained import initial_weights
from mocofast.engine.checkpoint.resume import open_run
from mocofast.engine.checkpoint.run_folder import RunFolder
from mocofast.engine.config import Config, flatten
from mocofast.engine.console import announce, progress_bar
from mocofast.engine.distributed.ranks import Ranks, join_ranks
from mocofast.engine.methods.batch import BatchMaker
from mocofast.engine.metrics.health import config_warnings
from mocofast.engine.metrics.reporter import Journal
from mocofast.engine.runtime.plan import Runtime
from mocofast.engine.training.cuda_graph import step_runner
from mocofast.engine.training.interrupts import stop_requests
from mocofast.engine.training.loop import Loop
from mocofast.engine.training.monitor import KnnMonitor
from mocofast.engine.training.startup_check import checked_runtime
from mocofast.engine.training.step import TrainStep
from mocofast.errors import TrainingError, UsageError
from mocofast.kernels.dispatch import triton_for


@dataclass(frozen=True)
class Outcome:
    """`interrupted`: a signal stopped the run early, and the same call continues it."""

    step: int
    total_steps: int
    interrupted: bool


def pretrain(config: Config) -> Outcome:
    """Train into the folder `config.out`, continuing from its newest checkpoint if it has one."""
    with stop_requests() as signals:
        return pretrain_until_signalled(config, signals)


def pretrain_until_signalled(config: Config, signals: list[int]) -> Outcome:
    if not config.out:
        raise UsageError("No run folder was given. Set --out.")
    with ExitStack() as stack:
        ranks = stack.enter_context(join_ranks(config.train.timeout_s))
        shared = config.override({"data.workers": None})
        ranks.require_agreement(flatten(asdict(shared)), "the config")
        ranks.on_leader(partial(resolve_source, config.data.path))
        resolve(config.data, ranks.device)
        try:
            runtime = checked_runtime(config, ranks)
            ranks.require_agreement({"precision": str(runtime.dtype)}, "their hardware")
            stack.enter_context(triton_for(runtime.kernels))
            return _train(config, runtime, signals, stack)
        except torch.OutOfMemoryError as error:
            raise TrainingError(
                f"Out of memory with {config.train.batch_size // ranks.size} images per rank. Use "
                "more GPUs, which changes no result, or lower train.batch_size (with "
                "--optim.scale_lr true) or data.image_size."
            ) from error


def _train(config: Config, runtime: Runtime, signals: list[int], stack: ExitStack) -> Outcome:
    ranks, folder, train = runtime.ranks, RunFolder(config.out), config.train
    ranks.on_leader(partial(folder.lock, stack))
    index, checkpoint = open_run(config, folder, ranks)
    sampler = make_sampler(config, index, ranks)
    total = sampler.steps_per_epoch * train.epochs
    last = total if train.stop_at_step is None else min(total, train.stop_at_step)

    step = TrainStep(config, runtime, len(index))
    step.copy_from_leader()
    done = checkpoint["step"] if checkpoint else 0
    if checkpoint:
        step.restore(checkpoint.pop("tensors"))
    elif config.model.init:
        step.restore(initial_weights(config), allow_missing=True)
    monitor = KnnMonitor(config, runtime) if config.monitor.train else None
    loader = open_loader(index, config.data, ranks.device)
    make_batch = BatchMaker(config, ranks, sampler.steps_per_epoch)
    run_step = stack.enter_context(step_runner(step, make_batch))

    if ranks.leads:
        folder.begin(config, done)
        setup = runtime.describe()
        setup["loader"] = loader.describe()
        setup["data"] = f"{len(index):,} images, {sampler.steps_per_epoch:,} steps an epoch"
        setup["run"] = f"{folder.path}, {'continuing after' if checkpoint else 'from'} step {done}"
        announce(setup, [*runtime.notes, *loader.notes])
        for warning in config_warnings(config, len(index)):
            folder.warn(0, warning)

    bar = stack.enter_context(progress_bar(shown=ranks.leads))
    writer = CheckpointWriter(folder.checkpoints, train.keep_checkpoints)
    loop = Loop(
        config=config,
        ranks=ranks,
        folder=folder,
        sampler=sampler,
        loader=loader,
        step=step,
        run_step=run_step,
        journal=Journal(config, folder, sampler.steps_per_epoch, bar, done),
        monitor=monitor,
        writer=stack.enter_context(closing(writer)),
        signals=signals,
    )
    if last == 0 and not checkpoint:
        loop.save(0)
    done = loop.run(done, last)
    if ranks.leads and done == total:
        folder.finished.touch()
    return Outcome(done, total, interrupted=done < last)


def make_sampler(config: Config, index: Index, ranks: Ranks) -> Sampler:
    return Sampler(
        count=len(index),
        batch_size=config.train.batch_size,
        augment=config.augment,
        seed=config.train.seed,
        order=config.data.order,
        rank=ranks.rank,
        ranks=ranks.size,
    )
