"""The `profile` command, which finds the bottleneck of training on the user's own dataset.

It reports the bottleneck, its cause, and the remedies that help.
"""

import logging
import math
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from itertools import count, islice
from pathlib import Path
from typing import Any

import torch

from mocofast.base.console import announce
from mocofast.base.errors import UsageError
from mocofast.base.outputs import Output
from mocofast.bench.profile.page_cache import DESCRIPTIONS, PageCache
from mocofast.bench.profile.remedies import Search
from mocofast.bench.profile.sample import take_sample
from mocofast.bench.profile.stages import Seconds, Stages, slowest_data_stage
from mocofast.bench.profile.stragglers import compare_ranks
from mocofast.bench.profile.trials import LEAST_GAIN, Remedy
from mocofast.data.backends.choice import backends_by_speed, why_unavailable, workers_beside_a_gpu
from mocofast.data.index.index import Index
from mocofast.data.loader import Loader
from mocofast.data.survey import show_notes
from mocofast.engine.config import Config
from mocofast.engine.distributed.ranks import Ranks, join_ranks
from mocofast.engine.growth import Phase
from mocofast.engine.inputs import check_transform, fitted_to, make_loader, open_loader, view_groups
from mocofast.engine.runtime.plan import Runtime, loader_runtime, require_divisible
from mocofast.engine.training.batch import Batch
from mocofast.engine.training.phases import Phases
from mocofast.engine.training.settings import Request

log = logging.getLogger(__name__)

# Each stage's seconds, by loader backend. The first backend is the one that the config chooses.
Timings = dict[str, Seconds]

_CACHED = "together, cached"
_VERDICTS = {
    "step": "The loader keeps up.",
    "shuffle": "The links between ranks are slow. Look at NCCL's choice with NCCL_DEBUG=INFO.",
}


@dataclass
class _Profile:
    """One run of the `profile` command, which times each loader backend at each resolution."""

    config: Config
    ranks: Ranks
    index: Index
    rounds: int
    step_ms: float | None
    # The batch size that `pretrain` would fall back to, if images are few.
    smaller_batch: int | None
    phases: Phases | None  # The real training steps. None if `step_ms` stands in for the model.

    def __post_init__(self) -> None:
        config, ranks, index, phases = self.config, self.ranks, self.index, self.phases
        self.runtime = phases.loader_runtime if phases else loader_runtime(config, ranks)
        step_bytes = phases.largest_step_bytes if phases else 0
        self._of_the_run = open_loader(index, config, self.runtime, step_bytes)
        # The stages are timed without the cache of decoded images, as in a first epoch.
        chosen = Loader(index, self._of_the_run.settings)
        if ranks.leads:
            setup = (phases.describe() if phases else {}) | {"loader": chosen.settings.describe()}
            setup["cache"] = self._of_the_run.cache_summary
            announce(setup, [*(phases.notes if phases else ()), *chosen.settings.notes])
        is_named = config.data.backend != "auto" or config.data.channels not in (1, 3)
        self.loaders = [chosen, *([] if is_named else _other_loaders(chosen, config, self.runtime))]
        if self.smaller_batch and ranks.leads:  # The user may want to start again at once.
            show_notes([self._about_the_batch()])
        if len(self.loaders) > 1 and ranks.leads:
            log.info("Every backend is timed. For a quicker look, name one in --data.backend.")
        self.sample = take_sample(index, config.data)
        self.cache, self._unread = PageCache(index, self.sample.stored_bytes), count()

    def run(self, trace: Output | None) -> dict[str, Any]:
        batch = self.config.train.batch_size
        steps_per_epoch = max(1, len(self.index) // batch)
        schedule = self.config.size_schedule(steps_per_epoch)
        own = {phase: self._time(self._stages(phase)) for phase in schedule.phases}
        of_ranks = self.ranks.gather_objects(own)
        timings = {phase: _slowest([each[phase] for each in of_ranks]) for phase in own}
        backend = self.loaders[0].settings.backend

        def seconds_starved(phase: Phase) -> float:
            return len(phase.steps) * max(0, _shortfall(timings[phase][backend]))

        worst = max(reversed(timings), key=seconds_starved)
        stages = self._stages(worst)
        found = self._verdict(stages, timings[worst])
        if self.ranks.size > 1:
            found |= compare_ranks(self.runtime, own[worst][backend]["loader"])
        if trace:
            self._trace(stages, trace)
        whole_run = 0.0
        for phase, seconds in ((phase, timings[phase][backend]) for phase in timings):
            decoded = len(range(phase.steps.start, min(phase.steps.stop, steps_per_epoch)))
            later = seconds.get(_CACHED, seconds["together"])
            whole_run += decoded * seconds["together"] + (len(phase.steps) - decoded) * later
        return {
            "device": self.runtime.describe()["device"],
            "backend": backend,
            "batch_size": batch,
            "image_size": worst.size,
            **found,
            "page_cache": self.cache.state,
            "notes": self._notes(),
            "projected_hours": whole_run / 3600,
            "stages": _stage_rows(timings, batch),
        }

    def _stages(self, phase: Phase) -> Stages:
        return Stages(
            config=self.config.at_size(phase.size),
            runtime=self.runtime,
            index=self.index,
            sample=self.sample,
            cache=self.cache,
            run_step=self._step_of(phase),
            rounds=self.rounds,
            unread=self._unread,
        )

    def _step_of(self, phase: Phase) -> Callable[[Batch], None]:
        if self.phases is None:
            return lambda _: time.sleep(phase.cost * (self.step_ms or 0) / 1000)
        self.phases.change_to(phase)
        return self.phases.run_step

    def _time(self, stages: Stages) -> Timings:
        model = stages.of_model()
        found: Timings = {}
        for loader in self.loaders:
            backend = loader.settings.backend
            if self.ranks.leads:
                log.info(f"Timing the {backend} backend at {stages.config.view_size} px.")
            found[backend] = stages.of_loader(loader) | model
            found[backend]["together"] = stages.together(loader)
        if not self.ranks.any(self._of_the_run.cache is None):
            backend = self._of_the_run.settings.backend
            found[backend][_CACHED] = stages.together_from_cache(self._of_the_run)
        return found

    def _verdict(self, stages: Stages, timings: Timings) -> dict[str, Any]:
        """Return the bottleneck, its cause and the advice, after trying any promising remedies."""
        chosen, *others = self.loaders
        seconds = timings[chosen.settings.backend]
        # The loader runs concurrently with the step, so its stages matter only if the whole loader
        # is slower than the step.
        is_starved = _shortfall(seconds) > 0
        bottleneck = (
            slowest_data_stage(seconds) if is_starved else max(_VERDICTS, key=seconds.__getitem__)
        )
        cause, remedies = bottleneck, list[Remedy]()
        # A loader that is faster than the step can still delay it, for example with no workers.
        if is_starved or seconds["together"] > LEAST_GAIN * (seconds["step"] + seconds["shuffle"]):
            if self.ranks.leads:
                log.info("Trying remedies.")
            enough = seconds["together"] / LEAST_GAIN
            faster = [o for o in others if timings[o.settings.backend]["together"] < enough]
            cause, remedies = Search(stages, chosen, seconds, faster).run()
        if not is_starved:
            cause, remedies = bottleneck, [remedy for remedy in remedies if remedy.gain]
        verdict = _VERDICTS.get(bottleneck, f"The step waits for the loader. The cause: {cause}.")
        if is_starved and self.sample.outliers:
            verdict += f" {self.sample.outliers}"
        elif is_starved and not remedies:
            verdict += (
                " No change to the workers, the backend or the files that could be tried here was "
                "faster. This rank needs more cores, or a GPU's decoder."
            )
        if is_starved and _CACHED in seconds:
            verdict += (
                " These times are of the first epoch alone, since the images fit in memory. Later "
                f"a batch takes {1000 * seconds[_CACHED]:,.1f} ms in place of "
                f"{1000 * seconds['together']:,.1f}. If the images are a sample of a dataset that "
                "does not fit, add --data.memory_gb 0."
            )
        return {
            "bottleneck": bottleneck,
            "cause": cause,
            "verdict": verdict,
            "advice": " ".join([verdict, *(remedy.describe() for remedy in remedies)]),
            "remedies": [remedy._asdict() for remedy in remedies],
        }

    def _notes(self) -> list[str]:
        notes = [DESCRIPTIONS[self.cache.state]]
        if self.smaller_batch:
            notes.append(self._about_the_batch())
        is_for_a_gpu = self.step_ms is not None and self.ranks.device.type != "cuda"
        if is_for_a_gpu and not self.config.augment.transform:
            notes.append(
                "A GPU would take over the colour augmentation, and with DALI or nvJPEG the JPEG "
                "decoding too."
            )
        return notes

    def _about_the_batch(self) -> str:
        return (
            f"On only these {len(self.index):,} images, pretrain would lower the batch to "
            f"{self.smaller_batch}. To time that, add --train.batch_size {self.smaller_batch}."
        )

    def _trace(self, stages: Stages, output: Output) -> None:
        with closing(stages.train(self.loaders[0], self._unread)) as training:
            next(training)
            with torch.profiler.profile() as recording:
                list(islice(training, self.rounds))
        if self.ranks.leads:
            _write_trace(recording, output)


def profile(
    config: Config, rounds: int, trace: Output | None = None, step_ms: float | None = None
) -> dict[str, Any]:
    """Time each stage of training on the config's dataset, and return a report of the bottleneck.

    With `step_ms`, no model runs: a sleep of that length stands in for a step at the full
    resolution. With `trace`, a Chrome trace of some steps is written there too.
    """
    if rounds < 1:
        raise UsageError("--rounds must be at least 1.")
    if step_ms is not None and not 0 < step_ms < math.inf:
        raise UsageError("--step_ms must be a number above 0.")
    with join_ranks(config.train.timeout_s) as ranks, ExitStack() as stack:
        request = Request(config, ranks)
        ranks.on_leader(lambda: len(request.index))  # Rank 0 builds and caches the index for all.
        index, draft = request.index, request.draft
        batch, fitted_batch = draft.train.batch_size, fitted_to(index, draft).train.batch_size
        smaller_batch = fitted_batch if fitted_batch < batch else None
        is_a_sample = smaller_batch or len(index) < batch
        config, phases = request.resolve(_step_sizes(draft) if is_a_sample else {}), None
        check_transform(config)
        if step_ms is None:
            phases = stack.enter_context(Phases(config, ranks, max(len(index), batch)))
        elif config.data.workers is None and ranks.device.type != "cuda":
            config = config.derive({"data.workers": workers_beside_a_gpu()})
        require_divisible(config, ranks.size)
        return _Profile(config, ranks, index, rounds, step_ms, smaller_batch, phases).run(trace)


def _step_sizes(config: Config) -> dict[str, int]:
    """Return the config's batch size, BatchNorm group size and queue size, by config key.

    They are held fixed when the dataset is only a small sample, which would otherwise shrink them.
    """
    return {
        "train.batch_size": config.train.batch_size,
        "moco.bn_group_size": config.moco.bn_group_size,
        "moco.queue_size": config.moco.queue_size,
    }


def _shortfall(seconds: Seconds) -> float:
    """Return the seconds per batch by which the loader is slower than the step and the shuffle."""
    return seconds["loader"] - seconds["step"] - seconds["shuffle"]


def _slowest(of_ranks: list[Timings]) -> Timings:
    """Merge the timings of all ranks, taking the slowest rank's time for each stage."""
    return {
        backend: {stage: max(each[backend][stage] for each in of_ranks) for stage in seconds}
        for backend, seconds in of_ranks[0].items()
    }


def _stage_rows(timings: dict[Phase, Timings], batch: int) -> list[dict[str, Any]]:
    return [
        {
            "backend": backend,
            "image_size": phase.size,
            "stage": stage,
            "ms": 1000 * seconds,
            "images_per_s": batch / seconds if seconds else None,
        }
        for phase in timings
        for backend, of_stages in timings[phase].items()
        for stage, seconds in of_stages.items()
    ]


def _other_loaders(chosen: Loader, config: Config, runtime: Runtime) -> Iterator[Loader]:
    """Yield a loader for each available backend other than that of `chosen`."""
    for backend in backends_by_speed(runtime.device):
        if backend != chosen.settings.backend and not why_unavailable(backend, runtime.device):
            data = replace(config.data, backend=backend, color="auto")
            try:
                loader = make_loader(chosen.source, data, runtime, view_groups(config))
            except UsageError as error:
                log.warning(f"{error} It is not timed.")
            else:
                yield loader


def _write_trace(recording: torch.profiler.profile, output: Output) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch, output.path.name)  # torch compresses it if the name ends in .gz.
        recording.export_chrome_trace(str(file))
        if not file.exists():  # torch only logs its failure.
            raise UsageError(
                f"Cannot write the trace in {file.parents[1]}. Make room, or set TMPDIR."
            )
        content, is_compressed = file.read_bytes(), file.suffix == ".gz"
    with output.write("gzip" if is_compressed else "json") as target:
        target.write(content if is_compressed else content.rstrip())
