"""`pretrain`: checks the input, assembles a run's parts, and hands them to the loop."""

from contextlib import ExitStack, closing
from dataclasses import asdict, dataclass
from functools import partial

import torch

from mocofast.data.backends.choice import validate_backend
from mocofast.data.sources.index import resolve_source
from mocofast.engine.checkpoint.files import CheckpointWriter
from mocofast.engine.checkpoint.initial import initial_weights
from mocofast.engine.checkpoint.resume import open_run
from mocofast.engine.checkpoint.run_folder import RunFolder
from mocofast.engine.config import Config, flatten
from mocofast.engine.console import announce, log_to_console, progress_bar
from mocofast.engine.distributed.ranks import Ranks, join_ranks
from mocofast.engine.inputs import make_loader, make_sampler
from mocofast.engine.methods.batch import BatchMaker
from mocofast.engine.metrics.health import config_warnings
from mocofast.engine.metrics.reporter import MetricsReporter
from mocofast.engine.metrics.run_log import OnMetrics, RunLog
from mocofast.engine.metrics.trackers.choice import require_installed
from mocofast.engine.runtime.hardware import Hardware
from mocofast.engine.runtime.plan import plan_runtime
from mocofast.engine.training.cuda_graph import step_runner
from mocofast.engine.training.loop import Loop
from mocofast.engine.training.monitor import KnnMonitor
from mocofast.engine.training.startup_check import settled_config
from mocofast.engine.training.step import TrainStep
from mocofast.engine.training.tuning.store import ChoiceStore
from mocofast.engine.training.tuning.tuner import tuned_runtime
from mocofast.errors import TrainingError, UsageError
from mocofast.signals import ShouldStop, stop_requests

_EXTENDED = (
    "The run was extended from {before} to {now} epochs. From here on, the learning rate follows "
    "the longer schedule."
)


@dataclass(frozen=True)
class Outcome:
    """`interrupted`: a signal stopped the run early, and the same call continues it."""

    step: int
    total_steps: int
    interrupted: bool


def pretrain(config: Config, on_metrics: OnMetrics | None = None, extend: bool = False) -> Outcome:
    """Train into the folder `config.out`, continuing from its newest checkpoint if it has one.

    Rank 0 calls `on_metrics` with each row. With `extend`, `train.epochs` may have grown.
    """
    with log_to_console(), stop_requests() as should_stop:
        return pretrain_until_signalled(config, should_stop, on_metrics, extend)


def pretrain_until_signalled(
    config: Config,
    should_stop: ShouldStop,
    on_metrics: OnMetrics | None = None,
    extend: bool = False,
) -> Outcome:
    if not config.out:
        raise UsageError("No run folder was given. Set --out.")
    with join_ranks(config.train.timeout_s) as ranks, ExitStack() as resources:
        config = _checked_input(config, ranks)
        try:
            run_log = RunLog(RunFolder(config.out), on_metrics)
            return _train(config, ranks, should_stop, resources, run_log, extend)
        except torch.OutOfMemoryError as error:
            raise TrainingError(
                f"Out of memory with {config.images_at_a_time(ranks.size)} images at a time. More "
                "GPUs or a smaller train.micro_batch_size change no result; it must be a multiple "
                "of moco.bn_group_size. Or lower train.batch_size (with --optim.scale_lr true) "
                "or data.image_size."
            ) from error


def _checked_input(config: Config, ranks: Ranks) -> Config:
    """What can be refused at once, before kernels compile or a file is written."""
    shared = config.override({"data.workers": None})  # Nodes may differ in their cores.
    ranks.require_agreement(flatten(asdict(shared)), "the config")
    ranks.on_leader(partial(resolve_source, config.data.path))
    validate_backend(config.data, ranks.device)
    require_installed(config.log.to)
    config = settled_config(config, ranks)
    planned = plan_runtime(config, ranks, Hardware.of(ranks.device))
    ranks.require_agreement({"precision": str(planned.dtype)}, "their hardware")
    return config


def _train(
    config: Config,
    ranks: Ranks,
    should_stop: ShouldStop,
    resources: ExitStack,
    run_log: RunLog,
    extend: bool,
) -> Outcome:
    folder, train = RunFolder(config.out), config.train
    ranks.on_leader(partial(folder.lock, resources))
    index, checkpoint = open_run(config, folder, ranks, extend)
    sampler = make_sampler(config, len(index), ranks)
    done = checkpoint["step"] if checkpoint else 0
    total = sampler.steps_per_epoch * train.epochs
    last = total if train.stop_at_step is None else min(total, train.stop_at_step)

    # Only now, so that a mistake in the dataset or the folder is named before minutes of compiling.
    runtime = tuned_runtime(config, ranks)
    step = TrainStep(config, runtime, len(index))
    step.copy_from_leader()
    if checkpoint:
        step.restore(checkpoint.pop("tensors"))  # Popped, so that their memory is freed.
    elif config.model.init:
        weights = ranks.on_leader(partial(initial_weights, config, step.tensors()))
        step.restore(weights, allow_missing=True)
    monitor = KnnMonitor(config, runtime) if config.monitor.train else None
    loader = make_loader(index, config.data, runtime)
    make_batch = BatchMaker(config, ranks, sampler.steps_per_epoch)
    run_step = resources.enter_context(step_runner(step, make_batch))

    if ranks.leads:
        folder.begin(config)
        ChoiceStore(config, runtime).keep_for_run(runtime.choices)
        resources.callback(run_log.close)
        run_log.rewind(done, config.log.to)
        if checkpoint and (before := checkpoint["config"]["train"]["epochs"]) != train.epochs:
            run_log.add_warning(done, _EXTENDED.format(before=before, now=train.epochs))
        setup = runtime.describe()
        setup["loader"] = loader.settings.describe()
        setup["data"] = f"{len(index):,} images, {sampler.steps_per_epoch:,} steps an epoch"
        setup["loss"] = f"{step.mechanism.chance_loss:.2f} at chance"
        setup["run"] = f"{folder.path}, {'continuing after' if checkpoint else 'from'} step {done}"
        announce(setup, [*runtime.notes, *loader.settings.notes])
        for warning in config_warnings(config, len(index)):
            run_log.add_warning(0, warning)

    reporter = MetricsReporter(
        config,
        run_log,
        resources.enter_context(progress_bar(shown=ranks.leads)),
        steps_per_epoch=sampler.steps_per_epoch,
        steps_done=done,
        chance_loss=step.mechanism.chance_loss,
        passes=step.mechanism.passes,
        ranks=ranks,
    )
    writer = CheckpointWriter(folder, train.keep_checkpoints)
    loop = Loop(
        config=config,
        ranks=ranks,
        sampler=sampler,
        loader=loader,
        make_batch=make_batch,
        step=step,
        run_step=run_step,
        run_log=run_log,
        reporter=reporter,
        monitor=monitor,
        writer=resources.enter_context(closing(writer)),
        should_stop=should_stop,
    )
    if last == 0 and not checkpoint:
        loop.save(0)  # The untrained encoder was asked for.
    done = loop.run(done, last)
    if ranks.leads and done == total:
        folder.finished.touch()
    return Outcome(done, total, interrupted=done < last)
