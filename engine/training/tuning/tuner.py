"""The tuner's entry points: a brief search as a run starts, and a full one for `mocofast tune`."""

import time
from dataclasses import asdict, replace
from typing import Any

from mocofast.base.console import announce
from mocofast.base.errors import TrainingError, UsageError
from mocofast.engine.config import Config
from mocofast.engine.distributed.ranks import Ranks, join_ranks
from mocofast.engine.runtime.hardware import Hardware, describe_device
from mocofast.engine.runtime.plan import Runtime, plan_runtime, with_choices
from mocofast.engine.training.settings import config_as_in_pretrain
from mocofast.engine.training.startup_check import checked_runtime
from mocofast.engine.training.tuning.candidates import candidates
from mocofast.engine.training.tuning.search import Search, TrialFailed
from mocofast.engine.training.tuning.store import ChoiceStore
from mocofast.kernels.dispatch import INTERPRETED

START_UP_BUDGET_S = 60  # For the checks and the search together.


def tuned_runtime(config: Config, ranks: Ranks, budget_s: float = START_UP_BUDGET_S) -> Runtime:
    """Return a self-checked `Runtime` with the fastest known choices for this run.

    It starts from any stored choices. On a GPU, it then tries the remaining candidates for as long
    as `budget_s` allows.
    """
    deadline = time.monotonic() + budget_s
    planned = plan_runtime(config, ranks, Hardware.of(ranks.device))
    store = ChoiceStore(config, planned)
    if stored := ranks.on_leader(store.find):
        planned = with_choices(planned, stored.choices, config)
    runtime = checked_runtime(config, ranks, planned)
    # A CPU's step takes too long for a short search, and the interpreter's speed means nothing.
    can_search = budget_s and ranks.device.type == "cuda" and not INTERPRETED
    untried = list(stored.untried) if stored else candidates(config, runtime, wide=False)
    if not (can_search and untried):
        return runtime
    try:
        search = Search(config, runtime)
    except TrialFailed as failure:  # If the step itself is at fault, training will say so.
        return _with_note(runtime, f"Nothing was tuned, since a trial step failed: {failure}")
    if search.note:
        runtime = _with_note(with_choices(runtime, search.best, config), search.note)
        untried = candidates(config, runtime, wide=False)
    untried = search.run(untried, deadline)
    runtime = with_choices(runtime, search.best, config)
    if untried:
        left = f"{len(untried)} choices are left to tune: the next new run goes on with them."
        runtime = _with_note(runtime, f"{left} `mocofast tune` has no time limit.")
    if ranks.leads:
        try:
            store.cache(search.best, untried)
        except OSError as error:
            return _with_note(runtime, f"The tuner's choices could not be cached: {error}")
    return runtime


def _with_note(runtime: Runtime, note: str) -> Runtime:
    return replace(runtime, notes=(*runtime.notes, note))


def tune(config: Config, wide: bool) -> dict[str, Any]:
    """Search for the fastest step from scratch, cache the result for new runs, and return a report.

    This is `mocofast tune`. `wide` also tries other tile shapes and `torch.compile`.
    """
    if INTERPRETED and config.train.kernels == "triton":
        raise UsageError("The interpreter's speed means nothing. Use --train.kernels auto.")
    with join_ranks(config.train.timeout_s) as ranks:
        config = config_as_in_pretrain(config, ranks)
        runtime = checked_runtime(config, ranks)
        if ranks.leads:
            announce(runtime.describe(), runtime.notes)
        try:
            search = Search(config, runtime)
        except TrialFailed as failure:
            raise TrainingError(f"The untuned step fails: {failure}") from failure
        if search.note and ranks.leads:
            announce({}, [search.note])
        search.run(candidates(config, with_choices(runtime, search.best, config), wide))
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
