"""A script for two ranks: in float64, each named method's steps equal those of one process."""

import sys

import torch

from mocofast.base.own_code import trusting
from mocofast.data.loader import Views
from mocofast.engine.distributed.ranks import join_ranks
from mocofast.engine.runtime.plan import Runtime
from mocofast.engine.training.batch import BatchMaker
from mocofast.engine.training.step import TrainStep
from tests.engine.steps import ALONE
from tests.support import tiny


def state_after_three_steps(name, ranks):
    config = tiny(changes={"moco.mechanism": name, "model.head_width": 32, "moco.dim": 16})
    step, mine = TrainStep(config, Runtime(ranks, torch.float64), 100), ranks.share(16)
    torch.manual_seed(0)
    for number in range(3):
        views = BatchMaker(config, ALONE, 100).random_views()
        own = Views(
            {key: pixels[mine] for key, pixels in views.groups.items()}, views.ids[mine], []
        )
        step(BatchMaker(config, ranks, 100)(own, number))
    step.meters.tensor[2] = 0  # The spread is the mean of each rank's own.
    return step.tensors()


if __name__ == "__main__":
    with join_ranks() as ranks:
        for name in sys.argv[1:]:
            with trusting(name):
                shared, alone = (state_after_three_steps(name, each) for each in (ranks, ALONE))
            torch.testing.assert_close(shared, alone, atol=1e-9, rtol=1e-9)
            print(f"{name} agrees", flush=True)
