"""Running the teacher over a dataset to store its features. All ranks compute, and rank 0 writes.

An image's stored record is reused if the image's file still has the same stamp (`Source.stamps`).
Otherwise the image is loaded again, and the teacher runs only if its pixels have changed.
"""

import logging
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import replace
from functools import cached_property, partial
from itertools import count, islice
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode

from mocofast.base.console import track
from mocofast.base.errors import TrainingError, UsageError
from mocofast.base.signals import ShouldStop, Stopped
from mocofast.data.loader import Loader, Views
from mocofast.data.randomness import Ints
from mocofast.data.sampling.sampler import centre_crop_plan
from mocofast.data.source import NO_STAMP, Source
from mocofast.data.transfer import upload
from mocofast.data.unusable import Unusable, UnusableTally
from mocofast.engine.config import Config
from mocofast.engine.inputs import make_loader
from mocofast.engine.runtime.plan import Runtime
from mocofast.engine.teacher.network import TeacherNetwork, images_at_a_time_on_a_cpu
from mocofast.engine.teacher.target_file import (
    Records,
    TargetFile,
    explaining_write_errors,
    record_type,
)
from mocofast.kernels.comparison import relative_error

log = logging.getLogger(__name__)

_PIXELS_AT_A_TIME_ON_A_GPU, _MOST_IMAGES_AT_A_TIME = 128 * 224**2, 512
# The pass runs in rounds of this many batches on each rank. Between two rounds, the ranks wait for
# their devices and for each other, and the results are saved.
_BATCHES_A_ROUND = {"cpu": 4, "cuda": 64}
_IMAGES_AT_ONCE, _RECORDS_AT_ONCE = 2**21, 4096
# Compiling is assumed to take a minute and to save a third of the time, so it pays off from three
# minutes of work. This is that work in FLOPs, at an assumed 200 TFLOP/s for an eager pass.
_LEAST_FLOPS_TO_COMPILE = 180 * 200e12
_MOST_COMPILED_ERROR = 0.05
_UNUSABLE = 0  # The `pixels` field of a record whose image is unusable, or not yet seen.


class _Doubts(NamedTuple):
    """The images that must be loaded, because their stored features may be missing or stale."""

    places: Ints  # Each image's position in the list of images that was asked for.
    stamps: Ints  # The present stamp of each image's file.
    seen_pixels: Ints  # The checksum of what the teacher saw, or `_UNUSABLE` if it saw nothing.


class _Round(NamedTuple):
    """One rank's results from one round of the teacher's pass, which is a few batches.

    A record's features are zeros if its image is unusable. They may also be if it has not changed.
    """

    ids: Ints
    records: Records
    unusable: list[Unusable]
    failure: UsageError | TrainingError | None = None


class TeacherPass:
    def __init__(
        self,
        source: Source,
        config: Config,
        runtime: Runtime,
        should_stop: ShouldStop,
        check_teacher: Callable[[], None] = lambda: None,
    ) -> None:
        """Prepare to run the teacher over the images of `source`.

        The teacher is loaded, and `check_teacher` is called, only once an image needs new features.
        """
        self._source, self._config, self._runtime = source, config, runtime
        self._should_stop, self._check_teacher = should_stop, check_teacher
        self._ranks, self._size = runtime.ranks, config.model.teacher_size or 0
        self._plan_of = partial(centre_crop_plan, share=1.0, size=self._size, bicubic=True)
        self._tally = UnusableTally(source, config.data.max_unusable)
        self.batch_size = images_at_a_time_on_a_cpu(self._size)
        if runtime.device.type == "cuda":
            self.batch_size = max(1, _PIXELS_AT_A_TIME_ON_A_GPU // self._size**2)
        self.batch_size = min(self.batch_size, _MOST_IMAGES_AT_A_TIME)
        self.computed = 0  # The images that the teacher has run on. Only rank 0 counts them.

    def fill_all(self, file: TargetFile | None, but: Ints, retries_unusable: bool = True) -> None:
        """Bring the stored features of all images up to date, except for the images `but`.

        It calls `fill` on one part of the dataset at a time, so that the lists of images stay
        small.
        """
        for start in range(0, len(self._source), _IMAGES_AT_ONCE):
            part = np.arange(start, min(start + _IMAGES_AT_ONCE, len(self._source)))
            self.fill(file, np.setdiff1d(part, but, assume_unique=True), retries_unusable)

    def fill(self, file: TargetFile | None, ids: Ints, retries_unusable: bool = True) -> None:
        """Compute and store the teacher's features of those images in `ids` that need new ones.

        All ranks must call this with the same ascending `ids`, and only rank 0 has the `file`. With
        `retries_unusable`, images that were unusable are tried again. A stop request raises
        `Stopped`. Everything that was finished before a stop or an error stays in the file.
        """
        ranks = self._ranks
        doubts = ranks.on_leader(lambda: self._doubts(file, ids, retries_unusable))
        if not len(doubts.places):
            return
        # Each image has a fixed position in a fixed batch. So neither a restart nor the number of
        # ranks changes the order of the floating-point sums that give its features.
        starts = np.flatnonzero(np.diff(doubts.places // self.batch_size)) + 1
        batches = np.split(np.arange(len(doubts.places)), starts)
        own = batches[ranks.rank :: ranks.size]
        steps = (ids[doubts.places[rows]] for rows in own)
        with closing(self.loader.stream(self._plan_of, steps, self._should_stop)) as views:
            work = (
                (loaded, _Doubts(*(column[rows] for column in doubts)))
                for loaded, rows in zip(views, own, strict=True)
            )
            rounds = self._rounds(file, work, len(batches))
            for _ in track(rounds, "teacher's pass", len(doubts.places), ranks.leads, size=int):
                pass

    def trial_batches(self) -> Generator[None, None, None]:
        """Run the teacher on one more batch at each `next`, for timing only. Nothing is stored."""
        slots = np.arange(self.batch_size)
        steps = ((start + slots) % len(self._source) for start in count(0, self.batch_size))
        with closing(self.loader.stream(self._plan_of, steps)) as batches:
            for views in batches:
                self._start(views, _Doubts(slots, 0 * slots, 0 * slots))
                yield

    def _doubts(self, file: TargetFile | None, ids: Ints, retries_unusable: bool) -> _Doubts:
        assert file is not None
        found = [np.empty((3, 0), np.int64)]
        for start in range(0, len(ids), _RECORDS_AT_ONCE):
            some = ids[start : start + _RECORDS_AT_ONCE]
            records, stamps = file.read(some), np.array(self._source.stamps(some.tolist()))
            are_doubtful = (stamps == NO_STAMP) | (stamps != records["stamp"])
            are_doubtful |= (records["pixels"] == _UNUSABLE) & retries_unusable
            columns = start + np.arange(len(some)), stamps, records["pixels"]
            found.append(np.stack(columns)[:, are_doubtful])
        return _Doubts(*np.concatenate(found, axis=1))

    def _rounds(
        self, file: TargetFile | None, work: Iterator[tuple[Views, _Doubts]], batches: int
    ) -> Iterator[int]:
        """Run the pass in rounds, store each one's results, and yield its number of images.

        The number counts the images of all ranks.
        """
        ranks, a_round = self._ranks, _BATCHES_A_ROUND[self._runtime.device.type]
        started = time.perf_counter()
        for _ in range(0, batches, a_round * ranks.size):
            rounds = ranks.gather_objects(self._round(islice(work, a_round)))
            seconds, started = time.perf_counter() - started, time.perf_counter()
            ranks.on_leader(partial(self._store, file, rounds, seconds))
            self._tally.add(each for of_a_rank in rounds for each in of_a_rank.unusable)
            self._tally.refuse_too_many()
            if ranks.any(self._should_stop()):
                raise Stopped
            for of_a_rank in rounds:
                if of_a_rank.failure:
                    raise of_a_rank.failure
            yield sum(len(of_a_rank.ids) for of_a_rank in rounds)

    def _round(self, work: Iterator[tuple[Views, _Doubts]]) -> _Round:
        """Run this rank's batches of one round, and return their records.

        A `UsageError` or `TrainingError` is returned in the result instead of being raised, so that
        all ranks can raise it together and none is left waiting.
        """
        started, failure = [], None
        try:
            for views, doubts in work:
                started.append((views.ids, views.unusable, doubts, *self._start(views, doubts)))
        except (UsageError, TrainingError) as error:
            failure = error
        ids = np.concatenate([np.empty(0, np.int64), *(each[0] for each in started)])
        records, filled = np.zeros(len(ids), record_type(self._config.moco.dim)), 0
        # The host waits for the device only here, once all batches are queued.
        for _, _, doubts, checksums, features in started:
            batch = records[filled : (filled := filled + len(doubts.places))]
            batch["stamp"], batch["pixels"] = doubts.stamps, checksums.cpu()
            if features is not None:
                batch["features"] = features.cpu()
        unusable = [each for batch in started for each in batch[1]]
        records["features"][records["pixels"] == _UNUSABLE] = 0
        return _Round(ids, records, unusable, failure)

    def _start(self, views: Views, doubts: _Doubts) -> tuple[Tensor, Tensor | None]:
        """Start the teacher on one batch, and return the images' pixel checksums and features.

        The features are None, and the teacher does not run, if no usable image is new or has
        changed.
        """
        device, pixels = self._runtime.device, views.pixels[:, 0]
        is_usable = ~np.isin(views.ids, [each.sample for each in views.unusable])
        checksums = _checksums(pixels) * upload(is_usable, device)
        has_seen_all = (doubts.seen_pixels != _UNUSABLE)[is_usable].all()
        if has_seen_all and (checksums.cpu().numpy() == doubts.seen_pixels)[is_usable].all():
            return checksums, None
        slots = upload(doubts.places % self.batch_size, device)
        batch = pixels.new_zeros(self.batch_size, *pixels.shape[1:]).index_copy_(0, slots, pixels)
        return checksums, self.network(batch)[0][slots]

    @explaining_write_errors()
    def _store(self, file: TargetFile | None, rounds: list[_Round], seconds: float) -> None:
        assert file is not None
        ids, first = np.unique(np.concatenate([each.ids for each in rounds]), return_index=True)
        new, old = np.concatenate([each.records for each in rounds])[first], file.read(ids)
        is_same_image = new["pixels"] == old["pixels"]
        self.computed += int((~is_same_image).sum())
        new["seconds"] = seconds / max(1, len(ids))
        for field in "features", "seconds":
            new[field][is_same_image] = old[field][is_same_image]
        if len(odd := ids[~np.isfinite(new["features"]).all(1)]):
            raise TrainingError(
                f"The teacher's features of {self._source.path(int(odd[0]))} are not finite. Use "
                "--train.precision bf16 or fp32, or another teacher."
            )
        is_stored = is_same_image & (new["stamp"] == old["stamp"]) & (old["checksum"] != 0)
        if (differs := ~is_stored).any():
            file.write(ids[differs], new[differs])

    @cached_property
    def loader(self) -> Loader:
        data = replace(self._config.data, image_size=self._size)
        # The `memory` backend would keep images that this pass reads only once.
        data = replace(data, backend="auto") if data.backend == "memory" else data
        return make_loader(self._source, data, self._runtime)

    @cached_property
    def network(self) -> TeacherNetwork:
        self._check_teacher()
        eager = TeacherNetwork(self._config, self._runtime)
        if self._runtime.device.type != "cuda" or self._config.train.kernels == "torch":
            return eager
        shape = self.batch_size, self._size, self._size, self._config.data.channels
        noise = torch.randint(256, shape, dtype=torch.uint8, device=self._runtime.device)
        with FlopCounterMode(display=False) as counter:
            (wanted,) = eager(noise)
        batches = len(self._source) / self._ranks.size / self.batch_size
        if counter.get_total_flops() * batches < _LEAST_FLOPS_TO_COMPILE:
            return eager
        compiled = TeacherNetwork(self._config, self._runtime)
        try:
            compiled.compile()
            if (error := relative_error(compiled(noise)[0], wanted)) <= _MOST_COMPILED_ERROR:
                return compiled
            fault = f"its features are {error:.0%} off"
        except Exception as failure:  # The compiler fails in many ways.
            fault = str(failure).partition("\n")[0]
        log.warning(f"The compiled teacher FAILED its check: {fault}. It runs uncompiled.")
        return eager


def _checksums(pixels: Tensor) -> Tensor:
    """Return a positive checksum of each image. A change to any one pixel changes it."""
    values = pixels.flatten(1)
    places = torch.arange(1, values.shape[1] + 1, device=values.device)
    weights = (places * 0x9E3779B1 % 2**31) ** 2 // 2**16 % 2**28 + 1
    return (values * weights).sum(1) % 2**62 + 1
