"""The `pretrain` entry point, which checks its input, sets up a run and starts the loop."""

import logging
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial
from typing import Any

import torch
from torch import nn

from mocofast.base.console import announce, log_to_console, progress_bar
from mocofast.base.errors import TrainingError, UsageError
from mocofast.base.outputs import local_path
from mocofast.base.own_code import trusting
from mocofast.base.signals import ShouldStop, stop_requests
from mocofast.data.source import Source
from mocofast.engine.checkpoint.files import CheckpointWriter
from mocofast.engine.checkpoint.run_folder import RunFolder
from mocofast.engine.config import Config
from mocofast.engine.distributed.ranks import join_ranks
from mocofast.engine.inputs import cache_notes
from mocofast.engine.methods.method import Method
from mocofast.engine.metrics.health import config_warnings
from mocofast.engine.metrics.reporter import MetricsReporter
from mocofast.engine.metrics.run_log import OnMetrics, RunLog
from mocofast.engine.models.own import own_backbone
from mocofast.engine.teacher.loading import builder_of, forget_teacher, teacher_of
from mocofast.engine.training.loop import Loop
from mocofast.engine.training.monitor import KnnMonitor, KnnSample
from mocofast.engine.training.outcome import Outcome, measured, unmeasured
from mocofast.engine.training.phases import Phases
from mocofast.engine.training.planning.budget import fitted_to_budget
from mocofast.engine.training.resume import History, open_run
from mocofast.engine.training.settings import Request, check_draft, show_adjusted
from mocofast.engine.training.step import TrainStep
from mocofast.engine.training.teaching import Teaching
from mocofast.engine.training.tuning.decoder import tuned_loader
from mocofast.engine.training.tuning.loader_store import LoaderStore
from mocofast.engine.weights.initial import initial_weights

log = logging.getLogger(__name__)

_EXTENDED = (
    "The run was extended from {before} to {now} epochs. From here on, the learning rate follows "
    "the longer schedule."
)


def pretrain(
    config: Config,
    on_metrics: OnMetrics | None = None,
    extend: bool = False,
    *,
    backbone: nn.Module | None = None,
    dataset: Any = None,
    method: type[Method] | None = None,
    transform: Callable[[torch.Tensor], torch.Tensor] | None = None,
    teacher: nn.Module | None = None,
) -> Outcome:
    """Train into the folder `config.out`, continuing from its newest checkpoint if it has one.

    Rank 0 calls `on_metrics` with each row of metrics. With `extend`, a stored run may be given
    more `train.epochs`.

    The keyword arguments take Python objects in place of config keys: `backbone` (which is copied)
    for `model.arch`, `dataset` for `data.path`, `method` for `moco.mechanism`, `transform` for
    `augment.transform`, and `teacher` for `model.teacher`. A resume needs each of them again.
    """
    if backbone is not None and "model.arch" in config.named and not config.model.is_own:
        raise UsageError(
            f"Both a backbone and model.arch={config.model.arch} were given. Give one of them."
        )
    if dataset is not None and config.data.path:
        raise UsageError("Both a dataset and data.path were given. Give one of them.")
    if transform is not None and config.augment.transform.startswith("import:"):
        raise UsageError("Both a transform and augment.transform were given. Give one of them.")
    if (
        teacher is not None
        and config.model.teacher
        and not config.model.teacher.startswith("python:")
    ):
        raise UsageError("Both a teacher and model.teacher were given. Give one of them.")
    named, build_teacher = config.named, None if teacher is None else builder_of(teacher)
    with (
        log_to_console(),
        stop_requests() as should_stop,
        own_backbone(named.get("model.arch"), backbone) as arch,
        trusting(named.get("moco.mechanism"), method) as mechanism,
        trusting(config.augment.transform, transform) as transform_name,
        trusting(named.get("model.teacher"), build_teacher) as teacher_name,
        trusting(named.get("model.teacher_arch")),
    ):
        own = {"model.arch": arch, "moco.mechanism": mechanism, "augment.transform": transform_name}
        own["model.teacher"] = teacher_name
        config = config.override({key: name for key, name in own.items() if name})
        outcome = pretrain_until_signalled(config, should_stop, on_metrics, extend, dataset)
        for line in outcome.verdict:
            log.info(line)
        return outcome


def pretrain_until_signalled(
    asked: Config,
    should_stop: ShouldStop,
    on_metrics: OnMetrics | None = None,
    extend: bool = False,
    dataset: Any = None,
    started: float | None = None,
) -> Outcome:
    """Run one pretraining job until it is finished or `should_stop` returns true.

    The budget `train.minutes` counts from `started`, a `time.perf_counter` value, or by default
    from now.
    """
    started = started or time.perf_counter()
    if not asked.out:
        raise UsageError("No run folder was given. Set --out.")
    folder = RunFolder(local_path(asked.out))
    run_log = RunLog(folder, on_metrics)  # The run's elapsed time counts from here.
    with join_ranks(asked.train.timeout_s) as ranks, ExitStack() as resources:
        resources.callback(forget_teacher)
        request = Request(asked, ranks, dataset)
        check_draft(request)
        ranks.on_leader(partial(folder.lock, resources))
        config, source, checkpoint = open_run(request, folder, extend)
        try:
            if config.train.minutes and not checkpoint:
                config = fitted_to_budget(config, source, ranks, started)
            outcome = _train(config, request, should_stop, resources, run_log, source, checkpoint)
        except torch.OutOfMemoryError as error:
            raise TrainingError(
                f"Out of memory with {config.images_at_a_time(ranks.size)} images at a time. Use "
                "more GPUs, or a smaller train.micro_batch_size that is a multiple of "
                "moco.bn_group_size. Neither changes the result. Otherwise, lower train.batch_size "
                "or data.image_size."
            ) from error
        run_log.ending = "interrupted" if outcome.interrupted else "finished"
        return outcome


def _restore(
    step: TrainStep, config: Config, request: Request, checkpoint: dict[str, Any] | None
) -> History:
    """Load the job's starting state into `step`, and return the run's `History`.

    The state comes from the checkpoint, or else from `model.init`, or else stays randomly
    initialised.
    """
    step.copy_from_leader()
    if checkpoint:
        step.restore(checkpoint.pop("tensors"))  # Popped, so that their memory is freed.
        return History.of(checkpoint)
    history = History(config.preset_name)
    if config.model.teacher:
        history.teacher_digest, history.teacher_output = request.ranks.on_leader(
            lambda: (teacher_of(config).digest, teacher_of(config).output.tolist())
        )
    if config.model.init:
        weights, history.init_digest = request.ranks.on_leader(
            lambda: initial_weights(request.take_weights(), config, step.tensors())
        )
        step.restore(weights, allow_missing=True)
    return history


def _train(
    config: Config,
    request: Request,
    should_stop: ShouldStop,
    resources: ExitStack,
    run_log: RunLog,
    source: Source,
    checkpoint: dict[str, Any] | None,
) -> Outcome:
    folder, train, ranks = RunFolder(config.out), config.train, request.ranks
    steps_per_epoch = len(source) // train.batch_size
    done = checkpoint["step"] if checkpoint else 0
    total = train.total_steps(steps_per_epoch)
    last = total if train.stop_at_step is None else min(total, train.stop_at_step)

    # The step is built this late so that a mistake in the dataset or the run folder is reported
    # before minutes of compiling.
    if config.moco.method.teacher == "live":  # Each rank loads it from its own node's files.
        ranks.require_agreement({"digest": teacher_of(config).digest}, "the teacher")
    phases = resources.enter_context(Phases(config, ranks, len(source), done))
    history, runtime = _restore(phases.step, config, request, checkpoint), phases.loader_runtime
    monitor = KnnMonitor(config, runtime) if config.monitor.train else None
    # The graph is captured before the loader is made, so that the loader sees how much GPU memory
    # is left.
    phases.start()
    loader = tuned_loader(source, config, phases, is_new=not checkpoint)
    if monitor:
        monitor.keep_small_images(loader)
    sample = KnnSample(loader, config, runtime)

    if ranks.leads:
        folder.begin(config, is_new=not checkpoint)
        phases.keep_choices()
        LoaderStore(config, runtime).keep_for_run(loader.settings)
        resources.callback(run_log.close)
        run_log.rewind(done, config.log.to)
        if checkpoint and (before := checkpoint["config"]["train"]["epochs"]) != train.epochs:
            run_log.add_warning(done, _EXTENDED.format(before=before, now=train.epochs))
        setup = phases.describe()
        setup["loader"] = loader.settings.describe()
        setup["cache"] = loader.cache_summary
        setup["data"] = f"{len(source):,} images, {steps_per_epoch:,} steps per epoch"
        if train.minutes:
            length = f"{total:,} steps, or {train.epochs:.3g} epochs"
            setup["length"] = f"{length}, fitted to {train.minutes:g} minutes"
        if config.data.channels != 3:
            setup["bands"] = (
                f"{config.data.channels}, whose ranges and normalisation are in {folder.config}"
            )
        if config.model.teacher:
            when = (
                "run in every step"
                if config.moco.method.teacher == "live"
                else "run once for each image"
            )
            setup["teacher"] = f"{config.model.teacher} at {config.model.teacher_size} px, {when}"
        setup["classes"] = source.labels.describe()
        if source.groups:
            setup["groups"] = source.groups.describe()
        if (chance_loss := phases.step.method.chance_loss) is not None:
            setup["loss"] = f"{chance_loss:.2f} at chance, when nothing has been learned"
        setup["run"] = f"{folder.path}, {'continuing after' if checkpoint else 'from'} step {done}"
        announce(
            setup, [*phases.notes, *loader.settings.notes, *cache_notes(source, config, ranks)]
        )
        show_adjusted(config)
        for warning in config_warnings(config, len(source)):
            run_log.add_warning(0, warning)

    reporter = MetricsReporter(
        config,
        run_log,
        resources.enter_context(progress_bar(shown=ranks.leads)),
        steps_per_epoch=steps_per_epoch,
        steps_done=done,
        ranks=ranks,
    )
    teaching = Teaching(
        config=config,
        source=source,
        runtime=runtime,
        run_log=run_log,
        history=history,
        should_stop=should_stop,
    )
    writer = CheckpointWriter(folder, train.keep_checkpoints)
    loop = Loop(
        config=config,
        ranks=ranks,
        loader=loader,
        phases=phases,
        run_log=run_log,
        reporter=reporter,
        monitor=monitor,
        sample=sample if sample.can_be_scored else None,
        teaching=teaching if config.moco.method.teacher else None,
        history=history,
        writer=resources.enter_context(closing(writer)),
        should_stop=should_stop,
    )
    if last == 0 and not checkpoint:
        loop.save(0)  # `train.stop_at_step=0` asks for the untrained encoder.
    done = loop.run(done, last)
    if ranks.leads and done == total:
        folder.finished.touch()
    ended = Outcome(done, total, interrupted=done < last)
    if monitor or sample.can_be_scored or ended.interrupted:
        return ranks.on_leader(lambda: measured(ended, run_log, folder, by_monitor=bool(monitor)))
    return unmeasured(ended, folder, source, config)
