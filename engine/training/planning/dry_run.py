"""`pretrain --dry_run`: what a run would be and what it would cost, with no run folder written."""

import time
from dataclasses import dataclass

from mocofast.data.survey import check_dataset
from mocofast.engine.checkpoint.files import read_newest
from mocofast.engine.checkpoint.run_folder import RunFolder
from mocofast.engine.config import Config
from mocofast.engine.distributed.ranks import join_ranks
from mocofast.engine.runtime.hardware import describe_device
from mocofast.engine.runtime.plan import rank_counts
from mocofast.engine.training.planning.budget import longest_run
from mocofast.engine.training.planning.pace import Pace
from mocofast.engine.training.resume import require_one_batch, with_growth_kept
from mocofast.engine.training.settings import Request, check_draft, show_followed


@dataclass(frozen=True)
class Forecast:
    config: Config
    total_steps: int
    steps_done: int  # By a run that is already in `config.out`.
    seconds: float  # Of the whole job, from its start.
    teacher_seconds: float  # The part of that which the teacher's pass takes.
    peak_memory_gb: float  # For one rank: of its GPU, or on a CPU of its process.
    rank_counts: list[int]
    device: str


def dry_run(asked: Config, started: float) -> Forecast:
    """Time a few real steps, and project the job. It began at `started`, by `perf_counter`."""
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
            spent = time.perf_counter() - started  # That job would time its steps too.
            config = ranks.on_leader(lambda: longest_run(config, pace, spent))
        if ranks.leads:
            show_followed(config)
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
