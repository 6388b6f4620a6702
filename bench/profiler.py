"""`profile`: each stage of a step timed alone, then all together, on the user's own data."""

import logging
import tempfile
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import count, cycle, islice
from pathlib import Path
from typing import Any

import torch

from mocofast.bench.endless import endless_plans
from mocofast.bench.timing import seconds_per_call
from mocofast.console import announce
from mocofast.data.backends.choice import backends_by_speed, why_unavailable
from mocofast.data.backends.encoded import EncodedBatch
from mocofast.data.index.cache import open_index
from mocofast.data.index.index import Index
from mocofast.data.loader import Loader
from mocofast.data.parallel.process_pool import map_in_processes
from mocofast.data.profiler_range import profiler_range
from mocofast.data.sampling.sampler import Plan
from mocofast.data.source import Runs
from mocofast.data.transfer import upload
from mocofast.data.unusable import load_all, load_or_replace
from mocofast.engine.config import Config
from mocofast.engine.distributed.ranks import join_ranks
from mocofast.engine.growth import Phase
from mocofast.engine.inputs import make_loader, view_groups
from mocofast.engine.methods.batch import Batch, BatchMaker
from mocofast.engine.runtime.plan import Runtime
from mocofast.engine.training.phases import Phases
from mocofast.engine.training.resume import require_one_batch
from mocofast.engine.training.settings import config_as_in_pretrain
from mocofast.errors import UsageError
from mocofast.outputs import Output

log = logging.getLogger(__name__)

DATA_STAGES = ("reading", "decoding", "augmentation", "transfer")
_ADVICE = {
    "reading": "Raise data.workers, move the files to faster storage, or write shards with "
    "`mocofast data pack` and use --data.order shards.",
    "decoding": "Raise data.workers, shrink the images with `mocofast data pack --max_side 512`, "
    "or for a small dataset use --data.backend memory.",
    "augmentation": "On a GPU use --data.color fused. Otherwise raise data.workers.",
    "transfer": "Use --data.backend dali or nvjpeg, which send the GPU encoded bytes.",
    "shuffle": "The links between ranks are slow. Look at NCCL's choice with NCCL_DEBUG=INFO.",
    "step": "The loader keeps up. Add GPUs, and leave train.precision and train.kernels at auto.",
}


class _Preloaded(Index):
    """Some samples' bytes held in memory, so that decoding is timed without the storage."""

    def __init__(self, index: Index, samples: list[int]) -> None:
        super().__init__(index.stored, index.place, index.file)
        self._bytes = {s: load_or_replace(index, s, index.read, []) for s in samples}

    def reader(self, samples: Sequence[int], runs: Runs) -> Callable[[int], bytes]:
        return lambda sample: self._bytes.get(sample) or self.read(sample)


@dataclass
class _Stages:
    """Every method returns the seconds that one rank's batch takes."""

    config: Config
    runtime: Runtime
    index: Index
    rounds: int
    steps: Iterator[int]  # Shared by all stages, so that each reads files that are not cached.

    def __post_init__(self) -> None:
        ranks = self.runtime.ranks
        steps_per_epoch = len(self.index) // self.config.train.batch_size
        self.make_batch = BatchMaker(self.config, ranks, steps_per_epoch)
        self.views = self.make_batch.random_views()
        self.plan_of = endless_plans(self.config, self.index, ranks)

    def _drain(self, stream: Generator[Any, None, None], loader: Loader) -> float:
        # Workers finish together, so time whole rounds of one batch from each.
        workers = max(1, loader.settings.workers)
        with closing(stream):
            return seconds_per_call(lambda: next(stream), self.rounds * workers, 2 * workers)

    def loader_stages(self, loader: Loader) -> dict[str, float]:
        index, device, workers = self.index, self.runtime.device, loader.settings.workers

        def read(step: int) -> int:
            return sum(load_all(index, self.plan_of(step), lambda _, data: len(data), []))

        if loader.settings.backend == "memory":
            reading, plan, warm = 0.0, self.plan_of(next(self.steps)), loader
        else:
            reading = self._drain(map_in_processes(read, self.steps, workers), loader)
            plan = self.plan_of(next(self.steps))
            warm = Loader(_Preloaded(index, plan.ids.tolist()), loader.settings)
        without_color = replace(plan, programs=0 * plan.programs)
        decoding = self._drain(warm.stream(lambda _: without_color, count()), loader)

        view_shape = self.views.pixels.shape[2:]

        def recolor(plan: Plan) -> None:
            loader.augment([self.views.pixels.reshape(len(plan.ids), -1, *view_shape)], plan)

        if loader.settings.color == "dali":  # It is inside the pipeline, so take the difference.
            with_color = self._drain(warm.stream(lambda _: plan, count()), loader)
            augmentation = max(0.0, with_color - decoding)
        else:
            in_workers = workers if loader.settings.color == "workers" else 0
            augmentation = self._drain(map_in_processes(recolor, cycle([plan]), in_workers), loader)

        payload = warm.backend.prepare(plan).payload
        sent = payload.data if isinstance(payload, EncodedBatch) else payload
        parts = sent if isinstance(sent, list) else [sent]
        transfer = seconds_per_call(lambda: [upload(part, device) for part in parts], self.rounds)
        alone = dict(zip(DATA_STAGES, (reading, decoding, augmentation, transfer), strict=True))
        return alone | {"loader": self._drain(loader.stream(self.plan_of, self.steps), loader)}

    def train(
        self, loader: Loader, run_step: Callable[[Batch], None]
    ) -> Generator[None, None, None]:
        with closing(loader.stream(self.plan_of, self.steps)) as views:
            batches = self.make_batch.stream(views, first=0)
            while True:
                with profiler_range("next_batch"):
                    batch, _ = next(batches)
                with profiler_range("step"):
                    run_step(batch)
                yield

    def together(self, loader: Loader, run_step: Callable[[Batch], None]) -> float:
        return self._drain(self.train(loader, run_step), loader)

    def of_each_backend(self, loaders: list[Loader], phases: Phases) -> dict[str, dict[str, float]]:
        batch = self.make_batch(self.views, 0)
        model = {
            "shuffle": seconds_per_call(lambda: self.make_batch(self.views, 0), self.rounds),
            "step": seconds_per_call(lambda: phases.run_step(batch), self.rounds),
        }
        found: dict[str, dict[str, float]] = {}
        for loader in loaders:
            backend = loader.settings.backend
            if self.runtime.ranks.leads:
                log.info(f"Timing the {backend} backend at {self.config.view_size} px.")
            found[backend] = self.loader_stages(loader) | model
            found[backend]["together"] = self.together(loader, phases.run_step)
        return found


def _other_loaders(chosen: Loader, config: Config, runtime: Runtime) -> Iterator[Loader]:
    for backend in backends_by_speed(runtime.device):
        if backend != chosen.settings.backend and not why_unavailable(backend, runtime.device):
            data = replace(config.data, backend=backend, color="auto")
            try:
                loader = make_loader(chosen.source, data, runtime, view_groups(config))
            except UsageError as error:
                log.warning(f"{error} It is not timed.")
            else:
                yield loader


def find_bottleneck(seconds: dict[str, float]) -> str:
    """The loader works beside the step, so its stages matter only if it is slower as a whole."""
    starved = seconds["loader"] > seconds["step"] + seconds["shuffle"]
    return max(DATA_STAGES if starved else ("step", "shuffle"), key=seconds.__getitem__)


def _write_trace(recording: torch.profiler.profile, output: Output) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch, output.path.name)  # torch compresses it if its name says so.
        recording.export_chrome_trace(str(file))
        if not file.exists():  # torch only logs its failure.
            raise UsageError(
                f"Cannot write the trace in {file.parents[1]}. Make room, or set TMPDIR."
            )
        content, is_compressed = file.read_bytes(), file.suffix == ".gz"
    with output.write("gzip" if is_compressed else "json") as target:
        target.write(content if is_compressed else content.rstrip())


def profile(config: Config, rounds: int, trace: Output | None = None) -> dict[str, Any]:
    if rounds < 1:
        raise UsageError("--rounds must be at least 1.")
    with join_ranks(config.train.timeout_s) as ranks:
        config = config_as_in_pretrain(config, ranks)
        ranks.on_leader(
            lambda: require_one_batch(open_index(config.data.path, config.data), config)
        )
        index = open_index(config.data.path, config.data)
        with Phases(config, ranks, len(index)) as phases:
            runtime = phases.loader_runtime
            chosen = make_loader(index, config.data, runtime, view_groups(config))
            if ranks.leads:
                setup = phases.describe() | {"loader": chosen.settings.describe()}
                announce(setup, [*phases.notes, *chosen.settings.notes])
            is_named = config.data.backend != "auto" or config.data.channels not in (1, 3)
            loaders = [chosen, *([] if is_named else _other_loaders(chosen, config, runtime))]
            timings, steps = {}, count()
            for phase in phases.schedule.phases:
                phases.change_to(phase)
                stages = _Stages(config.at_size(phase.size), runtime, index, rounds, steps)
                timings[phase] = stages.of_each_backend(loaders, phases)
            if trace:
                with closing(stages.train(chosen, phases.run_step)) as training:
                    next(training)
                    with torch.profiler.profile() as recording:
                        list(islice(training, rounds))
                if ranks.leads:
                    _write_trace(recording, trace)
        return {"device": runtime.describe()["device"], **_verdict(config, timings)}


def _verdict(config: Config, timings: dict[Phase, dict[str, dict[str, float]]]) -> dict[str, Any]:
    """Of the first backend, which the config chooses, at the size where it waits the longest."""
    backend, batch = next(iter(next(iter(timings.values())))), config.train.batch_size

    def seconds_starved(phase: Phase) -> float:
        seconds = timings[phase][backend]
        return len(phase.steps) * max(0, seconds["loader"] - seconds["step"] - seconds["shuffle"])

    worst = max(reversed(timings), key=seconds_starved)
    by_backend, seconds = timings[worst], timings[worst][backend]
    bottleneck = find_bottleneck(seconds)
    advice = _ADVICE[bottleneck]
    fastest = min(by_backend, key=lambda name: by_backend[name]["together"])
    if by_backend[fastest]["together"] < 0.9 * seconds["together"] and bottleneck in DATA_STAGES:
        advice = f"--data.backend {fastest} was faster here. {advice}"
    whole_run = sum(len(phase.steps) * timings[phase][backend]["together"] for phase in timings)
    return {
        "backend": backend,
        "image_size": worst.size,
        "bottleneck": bottleneck,
        "advice": advice,
        "projected_hours": whole_run / 3600,
        "stages": [
            {
                "backend": name,
                "image_size": phase.size,
                "stage": stage,
                "ms": 1000 * s,
                "images_per_s": batch / s if s else None,
            }
            for phase in timings
            for name, of_stages in timings[phase].items()
            for stage, s in of_stages.items()
        ],
    }
