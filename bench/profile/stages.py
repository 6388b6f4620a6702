"""Timing each stage of data loading and training alone, and then all of them together."""

from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import count, repeat
from typing import Any

import numpy as np

from mocofast.bench.endless import endless_plans
from mocofast.bench.profile.page_cache import PageCache
from mocofast.bench.profile.sample import Sample
from mocofast.bench.profile.stand_ins import InMemory
from mocofast.bench.timing import seconds_per_call
from mocofast.data.backends.encoded import EncodedBatch
from mocofast.data.backends.memory import Located
from mocofast.data.index.index import Index
from mocofast.data.loader import Loader
from mocofast.data.parallel.process_pool import ITEMS_PER_WORKER, map_in_processes
from mocofast.data.profiler_range import profiler_range
from mocofast.data.sampling.order import RUN_LENGTH
from mocofast.data.sampling.sampler import Plan
from mocofast.data.transfer import upload
from mocofast.data.unusable import load_all
from mocofast.engine.config import Config
from mocofast.engine.runtime.plan import Runtime
from mocofast.engine.training.batch import Batch, BatchMaker

DATA_STAGES = ("reading", "decoding", "augmentation", "transform", "transfer")
_RUNS_AT_ONCE = 2

Seconds = dict[str, float]  # Seconds per batch, by the stage's name.
Stream = Generator[Any, None, None]


@dataclass
class Stages:
    """Timers for the stages of data loading and training, at one image resolution.

    The timing methods return the seconds per batch on this rank. All ranks must call them together.
    """

    config: Config
    runtime: Runtime
    index: Index
    sample: Sample
    cache: PageCache
    run_step: Callable[[Batch], None]
    rounds: int
    unread: Iterator[int]  # Step numbers whose batches no trial has read yet.

    def __post_init__(self) -> None:
        ranks = self.runtime.ranks
        steps_per_epoch = max(1, len(self.index) // self.config.train.batch_size)
        self.make_batch = BatchMaker(self.config, ranks, steps_per_epoch)
        self.views = self.make_batch.random_views()
        self.plan_of = endless_plans(self.config, self.index, ranks)

    def of_model(self) -> Seconds:
        """Return the seconds per batch of the key shuffle and of the training step, each alone."""
        batch = self.make_batch(self.views, 0)
        return {
            "shuffle": seconds_per_call(lambda: self.make_batch(self.views, 0), self.rounds),
            "step": seconds_per_call(lambda: self.run_step(batch), self.rounds),
        }

    def of_loader(self, loader: Loader) -> Seconds:
        """Return the seconds per batch of each of the loader's stages, and of the whole loader."""
        device, workers = self.runtime.device, loader.settings.workers
        plan, reading = self.plan_of(0), self.reading(self.index, workers)
        warm = Loader(InMemory(self.index, self.sample.files), loader.settings)
        only_crops = replace(plan, programs=0 * plan.programs, seeds=None)
        decoding = self._drain(lambda steps: warm.stream(lambda _: only_crops, steps), workers)
        cropped = warm.backend.finish(warm.backend.prepare(plan))

        def alone(stage: Callable[[], object]) -> float:
            """Time one stage where the loader would run it: in the workers, or in this process."""

            def run(_: int) -> None:
                stage()

            used = workers if loader.settings.color == "workers" else 0
            return self._drain(lambda _: map_in_processes(run, count(), used), workers)

        seconds = {"reading": reading, "decoding": decoding}
        seconds["augmentation"] = alone(lambda: loader.augment(cropped, plan))
        if self.config.augment.transform:
            augmented = loader.augment(cropped, plan)
            seconds["transform"] = alone(lambda: loader.transform(augmented, plan))
        seconds["transfer"] = 0.0 if device.type == "cpu" else self._transfer(warm, plan)
        whole = self._drain(lambda s: loader.stream(self.plan_of, s), workers, self.plan_of)
        return seconds | {"loader": max(whole, reading) if self._reads_ahead(loader) else whole}

    def _transfer(self, loader: Loader, plan: Plan) -> float:
        payload, device = loader.backend.prepare(plan).payload, self.runtime.device
        sent = payload.data if isinstance(payload, EncodedBatch) else payload
        sent = sent.overflow if isinstance(sent, Located) else sent
        parts = sent if isinstance(sent, list) else [sent]
        return seconds_per_call(lambda: [upload(part, device) for part in parts], self.rounds)

    def reading(self, index: Index, workers: int, least: int = 0) -> float:
        """Return the seconds per batch to read the images' bytes, with no decoding."""
        plan_of = self._runs_of if self._reads_runs else self.plan_of

        def read(step: int) -> int:
            return sum(load_all(index, plan_of(step), lambda _, data: len(data), []))

        seconds = self._drain(lambda s: map_in_processes(read, s, workers), workers, plan_of, least)
        return seconds * len(self.plan_of(0).ids) / len(plan_of(0).ids)

    def together(self, loader: Loader, least: int = 0) -> float:
        """Return the seconds per batch when the loader feeds the training step."""
        workers, plan_of = loader.settings.workers, self.plan_of if _reads(loader) else None
        seconds = self._drain(lambda steps: self.train(loader, steps), workers, plan_of, least)
        if self._reads_ahead(loader):
            return max(seconds, self.reading(self.index, workers))
        return seconds

    def together_from_cache(self, loader: Loader) -> float:
        """Return the seconds per batch of training on images from the cache of decoded images.

        One batch is loaded into the cache and then repeated, which stands in for a later epoch.
        """
        loader.load(self.plan_of(0))
        return self._drain(lambda _: self.train(loader, repeat(0)), loader.settings.workers)

    def train(self, loader: Loader, steps: Iterator[int]) -> Stream:
        """Train on the loader's batches for the given step numbers, and yield after each step."""
        with closing(loader.stream(self.plan_of, steps)) as views:
            batches = self.make_batch.stream(views, first=0)
            while True:
                with profiler_range("next_batch"):
                    batch, _ = next(batches)
                with profiler_range("step"):
                    self.run_step(batch)
                yield

    @property
    def _reads_runs(self) -> bool:
        """Whether the dataset is read from shards in runs of consecutive images."""
        return self.config.data.order == "shards" and bool(self.index.shards)

    def _reads_ahead(self, loader: Loader) -> bool:
        """Return whether the loader prefetches many runs of consecutive images from storage.

        If it does, a short trial never waits for storage, although storage still limits a long run.
        """
        return self._reads_runs and _reads(loader)

    def _runs_of(self, step: int) -> Plan:
        """Return a plan of whole runs of consecutive images, as many as are fetched at once."""
        ranks = self.runtime.ranks
        first = (step * ranks.size + ranks.rank) * _RUNS_AT_ONCE * RUN_LENGTH
        ids = np.arange(first, first + _RUNS_AT_ONCE * RUN_LENGTH) % len(self.index)
        return replace(self.plan_of(0), ids=ids, runs=())

    def _drain(
        self,
        stream_of: Callable[[Iterator[int]], Stream],
        workers: int,
        plan_read_by: Callable[[int], Plan] | None = None,
        least: int = 0,
    ) -> float:
        """Return the mean seconds per batch of the stream that `stream_of(steps)` creates.

        Workers tend to finish at the same time, so whole rounds of one batch from each are timed.
        `plan_read_by` gives the plan that a step reads, so that the page cache can be prepared.
        """
        ranks = self.runtime.ranks
        workers = max(1, *ranks.gather_objects(workers))  # A step needs every rank.
        warm_up, calls = ITEMS_PER_WORKER * workers, workers * max(self.rounds, least // workers)
        if plan_read_by:
            self.cache.prepare(map(plan_read_by, range(calls + 2 * warm_up)))
        # This barrier starts all ranks together, so that they compete for resources as in training.
        ranks.gather_objects(None)
        with closing(stream_of(self.unread if self.cache.state == "remote" else count())) as stream:
            return seconds_per_call(lambda: next(stream), calls, warm_up)


def slowest_data_stage(seconds: Seconds) -> str:
    """Return the name of the data-loading stage that takes the longest.

    The stage `transform` is in `seconds` only if the config has the user's own `augment.transform`.
    """
    return max(DATA_STAGES, key=lambda stage: seconds.get(stage, 0))


def _reads(loader: Loader) -> bool:
    """Return whether the loader reads from real storage, and not from the in-memory stand-in."""
    return not isinstance(loader.source, InMemory)
