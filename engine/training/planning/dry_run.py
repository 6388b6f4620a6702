"""`pretrain --dry_run`: forecasting a run's settings, time and memory. No run folder is written."""

import time
from dataclasses import dataclass

from mocofast.data.survey import check_dataset
from mocofast.engine.checkpoint.files import read_newest
from mocofast.engine.checkpoint.run_folder import RunFolder
from mocofast.engine.config import Config
from mocofast.engine.distributed.ranks import join_ranks
from mocofast.engine.runtime.hardware import describe_device
from mocofast.engine.runtime.plan import rank_counts
from mocofast.engine.training.planning.budget import as_an_earlier_start_fitted_it, longest_run
from mocofast.engine.training.planning.pace import Pace
from mocofast.engine.training.resume import require_one_batch, with_growth_kept
from mocofast.engine.training.settings import Request, check_draft, show_adjusted


@dataclass(frozen=True)
class Forecast:
    config: Config
    total_steps: int
    steps_done: int  # The steps that a stored run in `config.out` has already done.
    seconds: float  # The projected time of the whole job, from its start.
    teacher_seconds: float  # The part of `seconds` that the teacher's pass takes.
    peak_memory_gb: float  # One rank's peak GPU memory, or on a CPU its process's memory.
    rank_counts: list[int]  # The numbers of ranks that can share the batch.
    device: str


def dry_run(asked: Config, started: float) -> Forecast:
    """Time a few real training steps, and return a forecast of the job's time and memory.

    `started` is the `time.perf_counter` value at which the job began.
    """
    with join_ranks(asked.train.timeout_s) as ranks:
        request, folder = Request(asked, ranks), RunFolder(asked.out)
        check_draft(request)

        def stored_run() -> tuple[Config, int] | None:
            if not (asked.out and (newest := read_newest(folder.checkpoints))):
                return None
            return with_growth_kept(request.draft, newest.content), newest.content["step"]

        stored = ranks.on_leader(stored_run)
        config, done = stored or (request.resolve(), 0)
        ranks.on_leader(lambda: check_dataset(request.index, config.data))
        require_one_batch(request.index, config)
        spent = time.perf_counter() - started
        pace = Pace.measure(config, request.index, ranks, with_teacher_pass=done == 0)
        if config.train.minutes and not stored:
            # The real job would also spend this time on timing its steps.
            spent = time.perf_counter() - started
            earlier = ranks.on_leader(lambda: as_an_earlier_start_fitted_it(config, pace.images))
            config = earlier or ranks.on_leader(lambda: longest_run(config, pace, spent))
        if ranks.leads:
            show_adjusted(config)
        return Forecast(
            config=config,
            total_steps=config.train.total_steps(pace.images // config.train.batch_size),
            steps_done=done,
            seconds=spent + pace.seconds_of_run(config, done),
            teacher_seconds=pace.teacher,
            peak_memory_gb=pace.peak_memory_gb,
            rank_counts=rank_counts(config),
            device=f"{ranks.size} x {describe_device(ranks.device)}",
        )
