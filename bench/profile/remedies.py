"""Diagnosing why the data loader is slow, and finding remedies.

A remedy that can be tried on the spot is recommended only if it made the trial faster.
"""

import shlex
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

from mocofast.base.urls import public_form
from mocofast.bench.profile.stages import DATA_STAGES, Seconds, Stages, slowest_data_stage
from mocofast.bench.profile.stand_ins import FirstBytes, InMemory
from mocofast.bench.profile.trials import LEAST_GAIN, Remedy, best_first, measured_gain
from mocofast.data.images.errors import UnusableImage
from mocofast.data.loader import Loader
from mocofast.data.pack.convert import Converter
from mocofast.data.parallel.workers import available_cores
from mocofast.engine.inputs import fitted_to

# The advised longer side of a stored image, as a multiple of a view's resolution. The smallest
# crops then have about as many pixels as a view.
_SIDES_A_VIEW = 512 / 224
_MOST_READERS = 64
# The cause is latency if one-byte reads take more than this share of the time of full reads.
_LONG_SHARE = 0.5


@dataclass
class Search:
    """A search for the cause of a slow data loader, and for remedies that help.

    All ranks must run it together. Each decides by the slowest rank's times, so they all agree.
    """

    stages: Stages
    loader: Loader
    seconds: Seconds  # The slowest rank's time for each stage.
    faster_backends: list[Loader]

    def __post_init__(self) -> None:
        self._ranks, self._sample = self.stages.runtime.ranks, self.stages.sample
        self._index, self._data = self.stages.index, self.stages.config.data
        self._stage = slowest_data_stage(self.seconds)
        self._max_side = round(_SIDES_A_VIEW * self._data.image_size)

    def run(self) -> tuple[str, list[Remedy]]:
        """Return the cause of the loader's slowness, and the remedies with the best one first."""
        cause = self._cause()
        found = best_first([*self._for_the_data(cause), *self._for_the_loader(cause)])
        # Nothing is unusual about the files, so the best remedy names the cause.
        if cause in DATA_STAGES and found and found[0].gain:
            cause = found[0].cause
        return cause, found

    def _cause(self) -> str:
        if self._stage == "reading":
            answers = self.stages.reading(FirstBytes(self._index), self.loader.settings.workers)
            is_latency = self._slowest(answers) > _LONG_SHARE * self.seconds["reading"]
            return "storage latency" if is_latency else "storage bandwidth"
        if self._stage == "decoding":
            if self._sample.longer_side > 2 * self._max_side:
                return "large images"
            if self._sample.format != "JPEG":
                return f"{self._sample.format} files"
        return self._stage

    def _for_the_data(self, cause: str) -> Iterator[Remedy]:
        """Yield ways to speed up a slow loader by changing the dataset, its order or its transform.

        `cause` is the diagnosed reason for the slowness, such as "storage latency".
        """
        if cause == "storage latency":
            yield from self._fewer_requests(cause)
        elif cause == "storage bandwidth":
            yield from self._fewer_bytes(cause)
        elif self._stage == "decoding" and cause != "decoding" and (smaller := self._smaller()):
            flags, files = smaller
            present, packed = (
                Loader(InMemory(self._index, each), self.loader.settings)
                for each in (self._sample.files, files)
            )
            if gain := self._gain(self.stages, packed, present):
                side = self._data.image_size
                advice = f"Make a lossy copy OUT that is enough for {side} px, and train on it"
                yield Remedy(cause, advice, flags, gain)
        if self._stage == "reading":
            yield Remedy(cause, "Copy the dataset to a local disk, or to faster storage")
        elif self._stage == "transform":
            yield Remedy(cause, "Make your augment.transform cheaper, or give this rank more cores")

    def _fewer_requests(self, cause: str) -> Iterator[Remedy]:
        if not self._index.shards:
            flags = f"{self._pack}, then --data.path OUT --data.order shards"
            yield Remedy(cause, "Opening each file is slow, so pack them into shards", flags)
        elif self._data.order != "shards":
            config = fitted_to(self._index, self.stages.config.override({"data.order": "shards"}))
            if gain := self._gain(replace(self.stages, config=config), self.loader):
                yield Remedy(
                    cause,
                    "In a new run, read consecutive images together",
                    "--data.order shards",
                    gain,
                )

    def _fewer_bytes(self, cause: str) -> Iterator[Remedy]:
        if smaller := self._smaller():
            flags, files = smaller
            times = sum(map(len, self._sample.files)) / sum(map(len, files))
            if times >= LEAST_GAIN:
                yield Remedy(cause, f"Train on a copy with {1 / times:.0%} of the bytes", flags)

    def _smaller(self) -> tuple[str, list[bytes]] | None:
        """Return a `data pack` command that would shrink the images, and the sample so converted.

        Return None if the images are already small JPEGs, or are not 8-bit RGB.
        """
        sample = self._sample
        max_side = self._max_side if sample.longer_side > self._max_side else None
        as_jpeg = sample.format != "JPEG"
        if not (sample.is_8_bit_rgb and (max_side or as_jpeg)):
            return None
        converter, files = Converter(self._data, max_side, as_jpeg), []
        for data in sample.files:
            with suppress(UnusableImage):
                files.append(converter.convert(data))
        return self._pack + f" --max_side {max_side}" * bool(max_side) + " --jpeg" * as_jpeg, files

    @property
    def _pack(self) -> str:
        """The `mocofast data pack` command line for this dataset, with no conversion options."""
        words = ["mocofast", "data", "pack", self._index.location, "--out", "OUT"]
        for key in ("root", "label_column", "group_column"):
            if value := getattr(self._data, key):
                words += [f"--{key}", public_form(value)]
        channels = self._data.channels
        return shlex.join(words) + f" --channels {channels}" * (channels != 3)

    def _for_the_loader(self, cause: str) -> Iterator[Remedy]:
        """Try more workers and other backends, and yield each change that is measurably faster."""
        settings = self.loader.settings
        # A worker that waits for storage needs no core.
        readers = min(_MOST_READERS, 4 * max(1, settings.workers)) * (cause == "storage latency")
        workers = min(self._ranks.gather_objects(max(readers, available_cores())))
        can_help = cause != "storage bandwidth"
        changes = []
        if can_help and self._ranks.any(workers > settings.workers):
            remedy = Remedy("too few workers", "Use more workers", f"--data.workers {workers}")
            changes.append((remedy, Loader(self._index, replace(settings, workers=workers))))
        for other in self.faster_backends:
            flags = f"--data.backend {other.settings.backend}"
            changes.append((Remedy("the backend", "Use another decoder", flags), other))
        for remedy, changed in changes:
            if gain := self._gain(self.stages, changed):
                yield remedy._replace(gain=gain)

    def _gain(self, stages: Stages, changed: Loader, present: Loader | None = None) -> float | None:
        def trial(stages: Stages, loader: Loader, least: int) -> float:
            return self._slowest(stages.together(loader, least))

        return measured_gain(
            partial(trial, self.stages, present or self.loader),
            partial(trial, stages, changed),
            self.seconds["together"],
        )

    def _slowest(self, seconds: float) -> float:
        return max(self._ranks.gather_objects(seconds))
