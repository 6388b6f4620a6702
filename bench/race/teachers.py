"""Giving the teacher to the race's recipes that use one, and timing its pass over the images."""

from pathlib import Path

from mocofast.base.signals import ShouldStop
from mocofast.data.source import Source
from mocofast.engine.config import Config
from mocofast.engine.distributed.ranks import Ranks
from mocofast.engine.runtime.plan import loader_runtime
from mocofast.engine.teacher.cache import cached_targets
from mocofast.engine.teacher.teacher_pass import TeacherPass
from mocofast.engine.training.monitor import labelled_sample

_NO_TEACHER = {
    "model": {"teacher": "", "teacher_arch": "", "teacher_size": None, "teacher_cache": ""}
}


def with_teacher_if_used(recipe: Config) -> Config:
    """Return the recipe with a cache folder for its teacher, or with no teacher if it uses none.

    By default, a race has its own cache of the teacher's features, so that the teacher's pass is
    timed on the race's hardware.
    """
    if not recipe.model.teacher:
        return recipe
    if not recipe.moco.method.teacher:
        return recipe.override(_NO_TEACHER)
    cache = recipe.model.teacher_cache or Path(recipe.out, "targets")
    return recipe.override({"model.teacher_cache": cache})


def seconds_of_teacher_pass(
    config: Config, source: Source, ranks: Ranks, should_stop: ShouldStop
) -> float:
    """Fill the cache of the teacher's features, and return the seconds that computing them took.

    That includes features which an earlier job computed. For a live teacher the result is 0, since
    its pass serves only to measure its accuracy, and so is not charged to the runs.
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
