"""Choosing DALI's settings by timing them beside the run's real step.

The decoder competes with the step for the GPU, and with the other ranks for the cores. So a trial
trains on all ranks at once, and the run's state is put back afterwards.
"""

import math
import time
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import asdict, replace
from itertools import cycle, islice
from typing import Any

import numpy as np
import torch

from mocofast.base import outages
from mocofast.base.console import announce
from mocofast.data.backends.choice import DecoderSettings
from mocofast.data.loader import Loader, Views
from mocofast.data.parallel.workers import available_cores
from mocofast.data.self_check import find_fault
from mocofast.data.source import Source
from mocofast.engine.config import Config
from mocofast.engine.distributed.ranks import join_ranks
from mocofast.engine.inputs import open_loader
from mocofast.engine.training.phases import Phases
from mocofast.engine.training.resume import require_one_batch
from mocofast.engine.training.settings import Request
from mocofast.engine.training.tuning.loader_store import DecoderSearch, LoaderStore
from mocofast.engine.training.tuning.search import Contest, TrialFailed, Verdict
from mocofast.kernels.dispatch import INTERPRETED

START_UP_BUDGET_S = 15
_LEAST_GAIN = 1.02
_BATCHES, _WARM_UP_STEPS, _TIMED_STEPS = 2, 4, 16
# The search starts from the settings of NVIDIA's MLPerf entry for ResNet-50.
FIRST_GUESS = DecoderSettings(hardware_share=0.99, threads=6, only_the_crops=True)
# Other shares of the JPEGs for the hardware decoder: DALI's default, one about half as large, and
# that of NVIDIA's own test for Hopper with 70 threads.
_OTHER_SHARES = 0.65, 0.35, 0.12


def tuned_loader(source: Source, config: Config, phases: Phases, is_new: bool) -> Loader:
    """Return the run's loader, with DALI's settings tuned for a new run. `phases` must be started.

    A resumed run decodes with the settings that it began with, or with DALI's defaults if it has no
    record of them.
    """
    runtime = phases.loader_runtime
    store, ranks = LoaderStore(config, runtime), runtime.ranks
    kept = None if is_new else ranks.on_leader(store.of_run)
    began_with = kept.backend if kept else None
    loader = open_loader(source, config, runtime, phases.largest_step_bytes, began_with)
    if kept:
        return _with_decoder(loader, kept.decoder)
    if not is_new or ranks.any(loader.settings.backend != "dali"):
        return loader
    # A CPU's step takes too long for a short search, and the interpreter's speed means nothing.
    can_search = ranks.device.type == "cuda" and not INTERPRETED
    tuner = DecoderTuner(loader, phases, store)
    found = ranks.on_leader(lambda: store.cached_search(tuner.image_pixels))
    if can_search and (found is None or found.tried < len(tuner.candidates)):
        found = tuner.search(found, deadline=time.monotonic() + START_UP_BUDGET_S)
    return _with_decoder(loader, found.best) if found else loader


def tune_decoder(config: Config) -> dict[str, Any] | None:
    """Search for DALI's fastest settings from scratch, with no time limit, for `mocofast tune`.

    Return the best settings and each trial's verdict, or None if the run would not use DALI.
    """
    with join_ranks(config.train.timeout_s) as ranks:
        request = Request(config, ranks)
        config, source = request.resolve(), request.index
        require_one_batch(source, config)
        with Phases(config, ranks, len(source)) as phases:
            phases.start()
            runtime = phases.loader_runtime
            loader = open_loader(source, config, runtime, phases.largest_step_bytes)
            if ranks.leads:
                setup = {"loader": loader.settings.describe(), "cache": loader.cache_summary}
                announce(setup, loader.settings.notes)
            if ranks.any(loader.settings.backend != "dali"):
                return None
            tuner = DecoderTuner(loader, phases, LoaderStore(config, runtime))
            best = tuner.search(None).best
    return {"choices": asdict(best), "candidates": [asdict(each) for each in tuner.verdicts]}


def _with_decoder(loader: Loader, decoder: DecoderSettings) -> Loader:
    if loader.settings.backend != "dali":
        return loader
    changed = Loader(loader.source, replace(loader.settings, decoder=decoder))
    changed.cache_summary = loader.cache_summary
    return changed


class DecoderTuner(Contest[DecoderSettings]):
    """Tunes DALI's decoder one setting at a time, and keeps each change that speeds up training."""

    def __init__(self, loader: Loader, phases: Phases, store: LoaderStore) -> None:
        super().__init__(phases.loader_runtime.ranks, _LEAST_GAIN)
        self._loader, self._phases, self._store = loader, phases, store
        # Every trial decodes the same files from memory, so that none gains from the page cache.
        plans = list(map(phases.sampler(loader.source.groups).plan, range(_BATCHES)))
        self._groups = plans[0].groups
        self._batches = outages.retrying(
            lambda: list(map(loader.backend.prepare, plans)), outages.LISTING_S
        )
        self.image_pixels = float(np.median(self._batches[0].payload.sizes.prod(1)))
        cores = min(self._ranks.gather_objects(available_cores()))
        self._first_guess = replace(FIRST_GUESS, threads=min(FIRST_GUESS.threads, cores))
        threads = sorted(
            {max(1, cores // 4), max(1, cores // 2), cores} - {self._first_guess.threads}
        )
        shares = _OTHER_SHARES if self._ranks.device.type == "cuda" else ()
        self.candidates: list[tuple[str, object]] = [
            *(("hardware_share", share) for share in shares),
            ("only_the_crops", False),
            *(("threads", count) for count in reversed(threads)),
        ]

    def search(self, earlier: DecoderSearch | None, deadline: float = math.inf) -> DecoderSearch:
        """Try decoder settings until the deadline, and cache and return the search's result.

        An `earlier` search is continued where it stopped. The training state is restored
        afterwards.
        """
        state = self._phases.step.snapshot()
        found = self._search(earlier or DecoderSearch(self._first_guess), deadline)
        self._phases.step.restore(state)
        if self._ranks.leads:
            with suppress(OSError):  # The step's own tuner reports a cache that cannot be written.
                self._store.cache(self.image_pixels, found)
        return found

    def _search(self, start: DecoderSearch, deadline: float) -> DecoderSearch:
        try:
            self.best, self.best_ms = start.best, self._ms(start.best)
        except TrialFailed as failure:
            self._note(Verdict("decoder", start.best.describe(), "dropped", reason=str(failure)))
            # Fall back to the loader's own settings, with which it has passed its self-check.
            own = DecoderSearch(self._loader.settings.decoder, start.tried)
            return own if own.best == start.best else self._search(own, deadline)
        reported = len(self.verdicts)
        for number in range(start.tried, len(self.candidates)):
            # At least one candidate is always tried, so that each start makes progress.
            if len(self.verdicts) > reported and self._ranks.any(time.monotonic() > deadline):
                return DecoderSearch(self.best, number)
            name, value = self.candidates[number]
            changed = replace(self.best, **{name: value})  # type: ignore[arg-type]
            if changed != self.best:
                self._challenge(f"decoder's {name}", value, changed)
        return DecoderSearch(self.best, len(self.candidates))

    def _ms(self, decoder: DecoderSettings) -> float:
        settings = replace(self._loader.settings, decoder=decoder, resolution=None)
        loader = Loader(self._loader.source, settings)
        self._require_no_failure(find_fault(loader, self._groups))
        return 1000 * max(self._ranks.gather_objects(self.seconds_a_step(loader)))

    def seconds_a_step(self, loader: Loader) -> float:
        times = []
        # `finish` notes a decoder's failure in its argument, so each call gets a copy.
        with closing(loader.finish_all(map(replace, cycle(self._batches)))) as views:
            batches = self._phases.make_batch.stream(self._on_all_ranks(views), first=0)
            for steps in (_WARM_UP_STEPS, _TIMED_STEPS):
                for batch, _ in islice(batches, steps):
                    self._phases.run_step(batch)
                if self._ranks.device.type == "cuda":
                    torch.cuda.synchronize()
                times.append(time.perf_counter())
        return (times[1] - times[0]) / _TIMED_STEPS

    def _on_all_ranks(self, views: Iterator[Views]) -> Iterator[Views]:
        """Yield the batches of `views`. If any rank fails to load one, all raise `TrialFailed`.

        The ranks agree before each step, so that none waits inside the step for a rank that failed.
        """
        while True:
            failure = None
            try:
                loaded = next(views)
            except Exception as error:  # Drivers and decoders fail in many ways. All end the trial.
                failure = f"{type(error).__name__}: {error}".splitlines()[0]
            self._require_no_failure(failure)
            yield loaded

    def _require_no_failure(self, failure: str | None) -> None:
        if self._ranks.any(failure is not None):
            raise TrialFailed(next(filter(None, self._ranks.gather_objects(failure))))
