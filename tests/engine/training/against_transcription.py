"""The engine beside the transcription. Also a script for `torchrun`, which adds more checks."""

import numpy as np
import torch

from mocofast.data.loader import Views
from mocofast.engine.distributed.ranks import join_ranks
from mocofast.engine.distributed.shuffle import key_permutation, shuffle
from mocofast.engine.evaluation.sync_batch_norm import synchronize_batch_norm
from mocofast.engine.runtime.plan import Runtime
from mocofast.engine.training.batch import BatchMaker
from mocofast.engine.training.step import TrainStep
from tests.engine.training.transcription import Transcription
from tests.support import tiny

SAMPLES = 20


def compare(ranks, changes, steps):
    sizes = {"train.batch_size": 8, "moco.bn_group_size": 4, "moco.queue_size": 19}
    config = tiny(changes={**sizes, "data.image_size": 36, "optim.lr": 0.003, **changes})
    step = TrainStep(config, Runtime(ranks, torch.float64), SAMPLES)
    plain, make_batch = Transcription(config, step.snapshot()), BatchMaker(config, ranks, 100)
    rng, mine = np.random.default_rng(0), ranks.share(8)
    for number in range(steps):
        pixels = torch.from_numpy(
            rng.integers(0, 256, (8, 2, 36, 36, config.data.channels), dtype=np.uint8)
        )
        ids = rng.permutation(SAMPLES)[:8]
        group_ids = rng.integers(-1, 3, 8) if config.data.group_column else np.full(8, -1)
        own_groups = group_ids[mine] if config.data.group_column else None
        batch = make_batch(Views({"whole": pixels[mine]}, ids[mine], [], own_groups), number)
        step.meters.reset()
        step(batch)
        banked = config.moco.mechanism == "memory_bank"
        rows = step.method.sample_rows(batch.step) if banked else None
        groups = [f"clip {group}" if group >= 0 else None for group in group_ids]
        loss = plain.step(pixels, ids, key_permutation(8, config.train.seed, number), rows, groups)
        assert abs(step.meters.read().loss - loss) < 1e-7, (number, step.meters.read().loss, loss)

    compared = set()
    for name, tensor in step.snapshot().items():
        if (wanted := plain.tensor(name)) is not None:
            torch.testing.assert_close(tensor, wanted, atol=1e-7, rtol=1e-7, msg=name)
            compared.add(name.partition(".")[0])
    return compared


def check_ranks_hold_the_same_state(ranks):
    config = tiny(changes={"train.batch_size": 8 * ranks.size, "moco.queue_size": 50})
    step, make_batch = TrainStep(config, Runtime(ranks), SAMPLES), BatchMaker(config, ranks, 100)
    torch.manual_seed(ranks.rank)
    for number in range(3):
        step(make_batch(make_batch.random_views(), number))
    for name in ("queue", "key.head.2.weight", "query.backbone.bn1.running_var"):
        copies = ranks.gather(step.tensors()[name][None])
        assert all(torch.equal(copy, copies[0]) for copy in copies), name


def check_shuffle(ranks):
    everything = torch.arange(6 * ranks.size, dtype=torch.uint8)[:, None]
    mine = ranks.share(len(everything))
    orders = [key_permutation(len(everything), 0, step) for step in range(10)]
    for order in [*orders, np.arange(len(everything)), np.arange(len(everything))[::-1].copy()]:
        assert torch.equal(shuffle(everything[mine], order, ranks), everything[order][mine])


def check_synchronised_batch_norm(ranks):
    torch.manual_seed(0)
    x, grad_out = torch.randn(2, 4 * ranks.size, 3, 5, 5, dtype=torch.float64)
    whole, mine = torch.nn.BatchNorm2d(3).double(), ranks.share(len(x))
    part = synchronize_batch_norm(torch.nn.Sequential(torch.nn.BatchNorm2d(3).double()), ranks)
    local = x[mine].clone().requires_grad_()
    wanted, actual = whole(x.requires_grad_()), part(local)
    wanted.backward(grad_out)
    actual.backward(grad_out[mine])
    ours = actual, local.grad, part[0].running_var
    torch.testing.assert_close(ours, (wanted[mine], x.grad[mine], whole.running_var))


if __name__ == "__main__":
    with join_ranks() as ranks:
        check_shuffle(ranks)
        check_ranks_hold_the_same_state(ranks)
        check_synchronised_batch_norm(ranks)
        if ranks.size == 2:
            for mechanism in ("moco", "end_to_end", "memory_bank"):
                compare(ranks, {"moco.mechanism": mechanism, "moco.symmetric": True}, steps=2)
            for mechanism in ("moco", "end_to_end"):
                compare(ranks, {"moco.mechanism": mechanism, "data.group_column": "clip"}, steps=3)
        print(f"rank {ranks.rank} agrees", flush=True)
