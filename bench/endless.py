"""An endless supply of batch plans for timing, even on a dataset smaller than one batch.

A plan names a batch's images and their random augmentation parameters.
"""

from collections.abc import Callable
from dataclasses import replace

from mocofast.data.sampling.sampler import Plan
from mocofast.data.source import Source
from mocofast.engine.config import Config
from mocofast.engine.distributed.ranks import Ranks
from mocofast.engine.inputs import make_sampler


def endless_plans(config: Config, source: Source, ranks: Ranks) -> Callable[[int], Plan]:
    """Return a function that gives the plan of this rank's batch for any step number.

    There is no last epoch. If the dataset is smaller than a batch, its images are repeated.
    """
    samples, batch = len(source), config.train.batch_size
    partners = source.groups if samples >= batch else None
    sampler = make_sampler(config, max(samples, batch), ranks, partners=partners)
    sampler = replace(sampler, epochs=None)

    def plan_of(step: int) -> Plan:
        plan = sampler.plan(step)
        return replace(plan, ids=plan.ids % samples)

    return plan_of
