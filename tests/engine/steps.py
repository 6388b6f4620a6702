"""A small training step, with a batch of noise for it."""

import torch

from mocofast.engine.distributed.ranks import Ranks
from mocofast.engine.runtime.hardware import Hardware
from mocofast.engine.runtime.plan import Runtime, plan_runtime, with_choices
from mocofast.engine.training.batch import BatchMaker
from mocofast.engine.training.startup_check import checked_runtime
from mocofast.engine.training.step import TrainStep
from tests.support import tiny

ALONE = Ranks(torch.device("cpu"))


def build(changes=None, dtype=torch.float32, optimizer="torch", **runtime):
    config = tiny(changes=changes)
    make_batch = BatchMaker(config, ALONE, 100)
    torch.manual_seed(0)
    step = TrainStep(config, Runtime(ALONE, dtype, named_optimizer=optimizer, **runtime), 100)
    return step, make_batch, make_batch.random_views()


def checked_with(config, ranks, choices):
    """As a run starts whose tuner has stored these choices."""
    planned = plan_runtime(config, ranks, Hardware.of(ranks.device))
    return checked_runtime(config, ranks, with_choices(planned, choices, config))
