"""The baselines compute MoCo, and are not slowed by anything that stock torch could avoid."""

from types import SimpleNamespace

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

import mocofast
from mocofast.bench.audit.trace import tracing
from mocofast.bench.suites.baselines import (
    GroupedNorm,
    StockStep,
    concatenation_free_loss,
    norm_for,
    queue_loss,
    stock_optimizer,
)
from mocofast.bench.suites.bench_fold import make_block
from mocofast.bench.suites.v3_baseline import StockV3Step
from mocofast.engine.distributed.ranks import Ranks
from mocofast.engine.models.normalize import Normalize
from mocofast.engine.runtime.plan import Runtime
from mocofast.engine.training.batch import BatchMaker
from mocofast.engine.training.step import TrainStep
from tests.engine.training.transcription import their_name
from tests.plain_muon import PlainMuon
from tests.support import V3, newest, three_comparable_steps, tiny

CPU = Runtime(Ranks(torch.device("cpu")))


def trace_as_one_graph(function):
    """A graph break would slow the tuned baseline, and flatter us."""
    return torch.compile(function, backend="eager", fullgraph=True)


@pytest.mark.parametrize(
    ("groups", "as_in_paper", "compile"),
    [(2, True, None), (1, False, None), (2, False, trace_as_one_graph)],
    ids=["paper", "eager", "tuned"],
)
def test_a_baselines_losses_and_weights_follow_ours(images, tmp_path, groups, as_in_paper, compile):
    three_steps = three_comparable_steps(images, tmp_path / "calm")
    changes = {"moco.bn_group_size": 16 // groups, "optim.warmup_epochs": 0}
    config = tiny(images, tmp_path / "run", three_steps | changes | {"train.stop_at_step": 0})
    mocofast.pretrain(config)
    start = newest(config.out)["tensors"]
    ours, make_batch = TrainStep(config, CPU, 100), BatchMaker(config, CPU.ranks, 100)
    ours.restore(start)
    stock = StockStep(config, CPU, groups, as_in_paper, compile)

    def theirs(name):
        role, _, rest = name.partition(".")
        return getattr(stock, role).state_dict()[their_name(rest)]

    stock.queue.copy_(start["queue"])
    for name in start:
        if name.startswith(("query.", "key.")):
            theirs(name).copy_(start[name])

    # The paper's baseline deals its samples out to the groups in turn. Ours are consecutive.
    dealt = torch.arange(16).view(2, 8).T.flatten() if as_in_paper else torch.arange(16)
    normalize = Normalize(config.augment.mean, config.augment.std, CPU.dtype, CPU.device)
    for number in range(3):
        views = make_batch.random_views()
        batch = make_batch(views, number)
        for view in range(2):
            stock.views[view].copy_(normalize(views.pixels[dealt, view]))
        stock.order.copy_(dealt.argsort()[batch.unshuffle.argsort()[dealt]])
        ours.meters.reset()
        ours(batch)
        assert stock().item() == pytest.approx(ours.meters.read().loss, abs=1e-4)

    for name in (
        "query.backbone.conv1.weight",
        "key.head.2.weight",
        "key.backbone.bn1.running_var",
    ):
        wanted = ours.tensors()[name]
        assert (theirs(name) - wanted).norm() < 0.01 * (wanted - start[name]).norm(), name


@pytest.mark.parametrize("as_in_paper", [True, False])
def test_the_v3_baseline_follows_ours(as_in_paper):
    config = tiny(changes=V3 | {"model.arch": "timm/test_vit", "optim.name": "adamw"})
    ours, make_batch = TrainStep(config, CPU, 100), BatchMaker(config, CPU.ranks, 100)
    torch.manual_seed(config.train.seed)  # The same start.
    stock = StockV3Step(config, CPU, as_in_paper, None if as_in_paper else trace_as_one_graph)
    normalize = Normalize(config.augment.mean, config.augment.std, CPU.dtype, CPU.device)
    for number in range(3):
        views = make_batch.random_views()
        for view in range(2):
            stock.views[view].copy_(normalize(views.pixels[:, view]))
        ours.meters.reset()
        ours(make_batch(views, number))
        assert stock().item() == pytest.approx(ours.meters.read().loss, abs=1e-3)


@pytest.mark.parametrize("tuned", [True, False])
def test_the_baselines_lars_moves_a_matrix_by_a_thousandth_of_its_norm(tuned):
    matrix, vector = torch.full((3, 3), 2.0), torch.ones(3)
    matrix.grad, vector.grad = torch.full((3, 3), 50.0), torch.full((3,), 50.0)
    stock_optimizer("lars", [matrix, vector], tuned)()
    assert (2 - matrix[0, 0].item(), vector[0].item()) == pytest.approx((6e-5, -0.5), rel=1e-2)


def test_the_papers_groups_move_no_more_memory_than_whole_batch_bn():
    def moved(groups):
        with FakeTensorMode():
            norm, x = GroupedNorm(64, groups, fold=True), torch.empty(64, 64, 14, 14)
            with tracing() as trace:
                norm(x.requires_grad_()).add_(x).relu_().backward(x.detach())
        return trace.moved.total()

    assert moved(groups=8) < 1.01 * moved(groups=1)


@pytest.mark.parametrize("contender", ["paper", "eager", "tuned"])
def test_the_baselines_group_their_batch_norm(contender):
    x = torch.randn(6, 4, 3, 5)
    y = norm_for(contender, 4, groups=2)(x)
    group = slice(1, None, 2) if contender == "paper" else slice(3, None)
    torch.testing.assert_close(y[group], torch.nn.BatchNorm2d(4)(x[group]))


def test_the_baselines_compute_the_same_loss():
    q, k, queue = torch.nn.functional.normalize(torch.randn(3, 20, 8), dim=2)
    torch.testing.assert_close(
        concatenation_free_loss(q, k, queue, 0.2), queue_loss(q, k, queue, 0.2)
    )


def test_the_folded_blocks_contenders_compute_the_same():
    torch.manual_seed(0)
    meter = SimpleNamespace(runtime=Runtime(Ranks(torch.device("cpu"))), compile=lambda f: f)
    norms = [GroupedNorm(channels, 2, fold=False) for channels in (32, 8)]
    shapes = (64, 8, 3, 3), (32, 8, 1, 1), (64, 32, 3, 3), (8, 32, 1, 1)
    inputs = [torch.randn(shape) for shape in shapes]
    ours, *others = (make_block(meter, c, *norms)(*inputs) for c in ("ours", "unfolded", "tuned"))
    torch.testing.assert_close(others, [ours] * 2, atol=1e-4, rtol=1e-4)


def test_the_baselines_muon_is_muon():
    torch.manual_seed(0)
    theirs = [torch.randn(shape) / 100 for shape in ((12, 2, 2, 2), (4, 9), (5,))]
    plain, start = ([each.clone() for each in theirs] for _ in range(2))
    for first, second in zip(theirs, plain, strict=True):
        first.grad = torch.randn_like(first)
        second.grad = first.grad.clone()
    stock_optimizer("muon", theirs, tuned=True)()
    PlainMuon(plain, 0.03, weight_decay=1e-4, vector_scale=5).step()
    for found, wanted, before in zip(theirs, plain, start, strict=True):
        assert (found - wanted).norm() < 0.05 * (wanted - before).norm()  # It may be in bf16.
