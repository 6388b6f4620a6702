"""A small training step, with a batch of noise for it."""

import torch

from mocofast.engine.distributed.ranks import Ranks
from mocofast.engine.methods.batch import BatchMaker
from mocofast.engine.runtime.plan import Runtime
from mocofast.engine.training.step import TrainStep
from tests.support import tiny

ALONE = Ranks(torch.device("cpu"))


def build(changes=None, dtype=torch.float32, optimizer="torch", **runtime):
    config = tiny(changes=changes)
    make_batch = BatchMaker(config, ALONE, 100)
    torch.manual_seed(0)
    step = TrainStep(config, Runtime(ALONE, dtype, named_optimizer=optimizer, **runtime), 100)
    return step, make_batch, make_batch.random_views()
