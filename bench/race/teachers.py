"""A teacher in a race: which recipes take it, and what its pass over the images costs them."""

from pathlib import Path

from mocofast.base.signals import ShouldStop
from mocofast.data.source import Source
from mocofast.engine.config import Config
from mocofast.engine.distributed.ranks import Ranks
from mocofast.engine.runtime.plan import loader_runtime
from mocofast.engine.teacher.cache import cached_targets
from mocofast.engine.teacher.teacher_pass import TeacherPass
from mocofast.engine.training.monitor import labelled_sample


def with_teacher_if_used(recipe: Config) -> Config:
    """By default a race has its own cache, so that the pass is timed on the race's hardware."""
    if not recipe.moco.method.teacher:
        return recipe.override({"model.teacher": "", "model.teacher_size": None})
    cache = recipe.model.teacher_cache or Path(recipe.out, "targets")
    return recipe.override({"model.teacher_cache": cache})


def seconds_of_teacher_pass(
    config: Config, source: Source, ranks: Ranks, should_stop: ShouldStop
) -> float:
    """Fill the cache, and return the time that all of its features took, in whichever job.

    A live teacher's pass only measures its accuracy, and so is not charged to its runs.
    """
    runtime = loader_runtime(config, ranks)
    teacher_pass = TeacherPass(source, config, runtime, should_stop)
    sample = labelled_sample(source.labels, source.groups)
    with cached_targets(source, config, runtime, should_stop) as file:
        teacher_pass.fill(file, sample)
        if config.moco.method.teacher == "live":
            return 0.0
        teacher_pass.fill_all(file, but=sample)
        return ranks.on_leader(lambda: file.seconds if file else 0.0)
