"""Plans for timing, which never run out, even on a dataset smaller than a batch."""

from collections.abc import Callable
from dataclasses import replace

from mocofast.data.sampling.sampler import Plan, Sampler
from mocofast.engine.config import Config


def endless_plans(
    config: Config, samples: int, ranks: int = 1, rank: int = 0
) -> Callable[[int], Plan]:
    batch = config.train.batch_size
    sampler = Sampler(
        count=max(samples, batch),
        batch_size=batch,
        augment=config.augment,
        seed=config.train.seed,
        order=config.data.order,
        rank=rank,
        ranks=ranks,
    )

    def plan_of(step: int) -> Plan:
        plan = sampler.plan(step)
        return replace(plan, ids=plan.ids % samples)

    return plan_of
