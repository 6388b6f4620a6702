"""The two ways to a tuned runtime: briefly as a run starts, and widely with `mocofast tune`."""

from dataclasses import asdict, replace
from typing import Any

from mocofast.engine.config import Config
from mocofast.engine.console import announce
from mocofast.engine.distributed.ranks import Ranks, join_ranks
from mocofast.engine.runtime.hardware import Hardware, describe_device
from mocofast.engine.runtime.plan import Runtime, plan_runtime, with_choices
from mocofast.engine.training.startup_check import checked_runtime, settled_config
from mocofast.engine.training.tuning.candidates import candidates
from mocofast.engine.training.tuning.search import Search, TrialFailed
from mocofast.engine.training.tuning.store import ChoiceStore
from mocofast.errors import TrainingError, UsageError
from mocofast.kernels.dispatch import INTERPRETED

_START_UP_BUDGET_S = 55


def tuned_runtime(config: Config, ranks: Ranks, may_search: bool = True) -> Runtime:
    """A checked runtime with the stored choices, or else with those that a short search finds."""
    store = ChoiceStore(config, plan_runtime(config, ranks, Hardware.of(ranks.device)))
    stored = ranks.on_leader(store.find)
    runtime = checked_runtime(config, ranks, stored)
    # A CPU's step takes too long for a short search, and the interpreter's speed means nothing.
    if stored or not may_search or ranks.device.type != "cuda" or INTERPRETED:
        return runtime
    return _settle_large_choices(config, runtime, store)


def _settle_large_choices(config: Config, runtime: Runtime, store: ChoiceStore) -> Runtime:
    large = candidates(config, runtime, wide=False)
    if not large:
        return runtime
    try:
        search = Search(config, runtime)
    except TrialFailed as failure:  # If the step itself is at fault, training will say so.
        return _with_note(runtime, f"Nothing was tuned, since a trial step failed: {failure}")
    finished = search.run(large, _START_UP_BUDGET_S)
    runtime = with_choices(runtime, search.best, config)
    if not finished:
        return _with_note(runtime, "Tuning ran out of time. `mocofast tune` has no limit.")
    if runtime.ranks.leads:
        try:
            store.cache(search.best)
        except OSError as error:
            return _with_note(runtime, f"The tuner's choices could not be cached: {error}")
    return runtime


def _with_note(runtime: Runtime, note: str) -> Runtime:
    return replace(runtime, notes=(*runtime.notes, note))


def tune(config: Config, wide: bool) -> dict[str, Any]:
    """Search afresh, and cache the result for the runs that start from now on."""
    if INTERPRETED and config.train.kernels == "triton":
        raise UsageError("The interpreter's speed means nothing. Use --train.kernels auto.")
    with join_ranks(config.train.timeout_s) as ranks:
        config = settled_config(config, ranks)
        runtime = checked_runtime(config, ranks)
        if ranks.leads:
            announce(runtime.describe(), runtime.notes)
        try:
            search = Search(config, runtime)
        except TrialFailed as failure:
            raise TrainingError(f"The untuned step fails: {failure}") from failure
        search.run(candidates(config, runtime, wide))
        store = ChoiceStore(config, runtime)
        if ranks.leads:
            store.cache(search.best)
    return {
        "device": describe_device(ranks.device),
        "choices": asdict(search.best),
        "untuned_ms": search.first_ms,
        "ms": search.best_ms,
        "candidates": [asdict(verdict) for verdict in search.verdicts],
        "file": str(store.cache_file),
    }
