"""Measuring a run's speed on a few real steps at each resolution, to project its total time."""

import math
import time
from collections.abc import Callable, Iterable
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from itertools import count, cycle
from statistics import median

import torch

from mocofast.data.index.cache import open_index
from mocofast.data.loader import Loader
from mocofast.data.source import Source
from mocofast.engine.config import Config
from mocofast.engine.distributed.ranks import Ranks
from mocofast.engine.image_cache import Room
from mocofast.engine.inputs import open_loader
from mocofast.engine.metrics.gauges import peak_memory_gb
from mocofast.engine.runtime.passes import work_in_passes
from mocofast.engine.runtime.plan import Runtime
from mocofast.engine.teacher.cache import count_uncached
from mocofast.engine.teacher.teacher_pass import TeacherPass
from mocofast.engine.training.monitor import labelled_sample, steps_between_measurements
from mocofast.engine.training.phases import Phases

# A machine's speed drifts, so a longer budget gets longer timings: this share of it, within limits.
_SHARE_OF_A_BUDGET, _SHORTEST_TIMING_S, _LONGEST_TIMING_S = 0.01, 2.0, 15.0
# The steps of the run that is set up for timing. A much shorter one might skip a resolution.
_STEPS_WITH_EVERY_SIZE = 10**10


@dataclass(frozen=True)
class Pace:
    """The measured seconds for each kind of a run's work, from which its time is projected.

    Every rank holds the slowest rank's figures.
    """

    images: int  # The dataset's size.
    # The seconds of one step at each resolution. If the loader caches decoded images, this leaves
    # out the decoding.
    step_by_size: dict[int, float]
    decoding: float  # What decoding adds to each step of the first epoch.
    set_up: float  # Building and checking the training step at all resolutions.
    teacher: float  # The teacher's pass over the images that its cache lacks.
    sample_images: int  # How many of the run's own images each kNN measurement uses.
    monitor_images: int  # The images in `monitor.train` and `monitor.val` together.
    peak_memory_gb: float  # One rank's peak memory, including the cache of decoded images.

    @classmethod
    def measure(
        cls, config: Config, source: Source, ranks: Ranks, with_teacher_pass: bool = True
    ) -> "Pace":
        sample = labelled_sample(source.labels, source.groups)
        paths = filter(None, (config.monitor.train, config.monitor.val))
        monitored = [open_index(path, config.data) for path in paths]
        epochs = _STEPS_WITH_EVERY_SIZE / (len(source) // config.train.batch_size)
        long_run = config.derive({"train.epochs": epochs, "train.growth_epochs": None})
        share = _SHARE_OF_A_BUDGET * 60 * (config.train.minutes or 0)
        seconds = min(max(share, _SHORTEST_TIMING_S), _LONGEST_TIMING_S)
        started, step_by_size, cold = time.perf_counter(), dict[int, float](), 0.0
        with Phases(long_run, ranks, len(source)) as phases:
            phases.start()
            runtime = phases.loader_runtime
            loader = open_loader(source, config, runtime, phases.largest_step_bytes)
            set_up = time.perf_counter() - started
            # A node may have been refused its cache, and all ranks must time the same steps.
            is_cached = not ranks.any(loader.cache is None)
            for phase in phases.schedule.phases:
                if phase != phases.current:
                    set_up += _seconds(partial(phases.change_to, phase), 1, ranks)
                if is_cached and not step_by_size:
                    most = phases.steps_per_epoch - 2
                    cold = _seconds_a_step(phases, loader, count(), seconds, most)
                # Repeated batches come from the cache, as all do after the first epoch.
                steps = cycle(range(2)) if is_cached else count()
                step_by_size[phase.size] = _seconds_a_step(phases, loader, steps, seconds)
            memory = peak_memory_gb(ranks.device)
            memory += _unfilled_cache_gb(loader, config, ranks) if is_cached else 0
        teacher = 0.0
        if config.moco.method.teacher and with_teacher_pass:
            others = [each for each in monitored if each.fingerprint != source.fingerprint]
            needs_all = config.moco.method.teacher == "cached" or len(others) < len(monitored)
            own = None if needs_all else sample
            images = ranks.on_leader(
                lambda: (
                    count_uncached(source, config, runtime, own)
                    + sum(count_uncached(each, config, runtime) for each in others)
                )
            )
            teacher = images and images * _teachers_seconds_an_image(
                source, config, runtime, seconds
            )
        return cls(
            images=len(source),
            step_by_size=step_by_size,
            decoding=max(0, cold - next(iter(step_by_size.values()))),
            set_up=max(ranks.gather_objects(set_up)),
            teacher=teacher,
            sample_images=len(sample),
            monitor_images=sum(map(len, monitored)),
            peak_memory_gb=max(ranks.gather_objects(memory)),
        )

    def seconds_of_steps(self, config: Config, done: int = 0) -> float:
        """Return the projected seconds of all steps after the first `done`, including loading."""
        steps_per_epoch = self.images // config.train.batch_size
        left = {
            size: len(range(max(done, steps.start), steps.stop))
            for size, _, steps in config.size_schedule(steps_per_epoch).phases
        }
        decoding = self.decoding * min(steps_per_epoch, sum(left.values()))
        return decoding + sum(self.step_by_size[size] * steps for size, steps in left.items())

    def seconds_of_knn(self, config: Config, done: int = 0) -> float:
        """Return the projected seconds of the kNN measurements that remain after `done` steps.

        They are not timed. The time of a forward pass is estimated from that of a training step.
        """
        train, steps_per_epoch = config.train, self.images // config.train.batch_size
        left = train.total_steps(steps_per_epoch) - done
        of_sample = steps_between_measurements(config, self.images, self.sample_images)
        of_monitor = config.monitor.every * steps_per_epoch
        images = self.sample_images * (math.ceil(left / of_sample) + (done == 0))
        images += self.monitor_images * (math.ceil(left / of_monitor) + (done == 0))
        a_pass = self.step_by_size[config.view_size] / train.batch_size / work_in_passes(config)
        return images * a_pass

    def seconds_of_run(self, config: Config, done: int = 0) -> float:
        """Return the projected seconds of a job that starts after `done` steps.

        They cover set-up, the teacher's pass, training and kNN measurements, but not opening the
        dataset.
        """
        training = self.seconds_of_steps(config, done) + self.seconds_of_knn(config, done)
        return self.set_up + self.teacher + training


def _seconds_a_step(
    phases: Phases, loader: Loader, steps: Iterable[int], seconds: float, most: float = math.inf
) -> float:
    sampler = replace(phases.sampler(loader.source.groups), epochs=None)
    with closing(loader.stream(sampler.plan, steps)) as views:
        batches, ranks = phases.make_batch.stream(views, first=0), phases.step.runtime.ranks
        return _seconds_a_call(
            lambda: phases.run_step(next(batches)[0]), loader, ranks, seconds, most
        )


def _teachers_seconds_an_image(
    source: Source, config: Config, runtime: Runtime, seconds: float
) -> float:
    teacher_pass, ranks = TeacherPass(source, config, runtime, lambda: False), runtime.ranks
    with closing(teacher_pass.trial_batches()) as batches:
        a_batch = _seconds_a_call(lambda: next(batches), teacher_pass.loader, ranks, seconds)
    return a_batch / teacher_pass.batch_size / ranks.size


def _seconds_a_call(
    work: Callable[[], object], loader: Loader, ranks: Ranks, seconds: float, most: float = math.inf
) -> float:
    """Return the seconds of one call of `work`, which consumes one batch from `loader`.

    After two first calls, it is called for about `seconds`, but no more than `most` times. The
    result is the median of three timings, since another process may disturb any one of them.
    """
    work()
    first = _seconds(work, 1, ranks)
    if first > 2 * seconds or most < 2:
        return first
    calls = int(min(most, seconds / first))
    if calls < 6:
        return median([first, _seconds(work, 1, ranks), _seconds(work, 1, ranks)])
    # Untimed calls first use up the prefetched batches, which would hide a slow loader.
    ahead = min(calls // 2, 4 * max(ranks.gather_objects(loader.settings.workers)))
    _seconds(work, ahead, ranks)
    a_timing = (calls - ahead) // 3
    return median(_seconds(work, a_timing, ranks) for _ in range(3)) / a_timing


def _seconds(work: Callable[[], object], calls: int, ranks: Ranks) -> float:
    """Call `work` `calls` times, and return the total seconds that the slowest rank took."""

    def now() -> float:
        if ranks.device.type == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter()

    start = now()
    for _ in range(calls):
        work()
    return max(ranks.gather_objects(now() - start))


def _unfilled_cache_gb(loader: Loader, config: Config, ranks: Ranks) -> float:
    """Return the gigabytes that the loader's cache of decoded images has yet to take.

    A cache in host memory takes its memory only as it fills. On a GPU the result is 0, since the
    cache there has taken all of its memory at once.
    """
    if ranks.device.type == "cuda" or not loader.cache:
        return 0.0
    needed = Room.measure(loader.source, loader.settings, ranks, config.data.memory_gb).needed
    return max(0, min(needed, loader.cache.capacity) - loader.cache.bytes_used) / 1e9
