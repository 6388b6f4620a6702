"""How long an epoch of a recipe takes here, from a few real steps at each of its image sizes."""

from contextlib import closing
from itertools import count, cycle

from mocofast.bench.endless import endless_plans
from mocofast.bench.timing import seconds_per_call
from mocofast.data.loader import Loader
from mocofast.data.source import Source
from mocofast.engine.config import Config
from mocofast.engine.distributed.ranks import Ranks
from mocofast.engine.inputs import open_loader
from mocofast.engine.training.phases import Phases

_LEAST_STEPS = 6


def seconds_an_epoch(config: Config, source: Source, ranks: Ranks) -> float:
    """The mean over a whole run, and the same on all ranks."""
    with Phases(config, ranks, len(source)) as phases:
        phases.start()
        loader = open_loader(source, config, phases.loader_runtime, phases.largest_step_bytes)
        seconds = 0.0
        for phase in phases.schedule.phases:
            phases.change_to(phase)
            step = _seconds_a_step(phases, loader, config.at_size(phase.size), ranks)
            seconds += len(phase.steps) * step
    return float(max(ranks.gather_objects(seconds))) / config.train.epochs


def _seconds_a_step(phases: Phases, loader: Loader, config: Config, ranks: Ranks) -> float:
    plan_of = endless_plans(config, loader.source, ranks)
    # The warm-up outlasts what the workers can have loaded ahead.
    steps = max(_LEAST_STEPS, *ranks.gather_objects(4 * loader.settings.workers))
    # All epochs but the first come from a cache, if there is one. Repeated batches do too.
    with closing(loader.stream(plan_of, cycle(range(2)) if loader.cache else count())) as views:
        batches = phases.make_batch.stream(views, first=0)
        return seconds_per_call(lambda: phases.run_step(next(batches)[0]), steps, steps // 2)
