"""One of timm's CNNs, with BN groups that span two real processes."""

from functools import partial

import pytest
import torch

from mocofast.engine.distributed.ranks import join_ranks
from mocofast.engine.runtime.choices import Choices
from mocofast.engine.runtime.plan import Runtime
from mocofast.engine.training.batch import BatchMaker
from mocofast.engine.training.step import TrainStep
from mocofast.kernels.batch_norm.general import grouped_batch_norm
from tests.engine.steps import build
from tests.forked import Forked
from tests.support import V3, tiny

RECIPE = V3 | {"model.arch": "timm/test_efficientnet", "model.drop_path": 0.2}


def compiled_as_one_graph_it_gives_one_ranks_step(ranks):
    alone, make_batch, views = build(RECIPE, torch.float64)
    alone(make_batch(views, 0))

    torch.compile = partial(torch.compile, backend="eager", fullgraph=True)
    config, mine = tiny(changes=RECIPE), ranks.share(16)
    step = TrainStep(
        config, Runtime(ranks, torch.float64, choices=Choices(backbone="compiled")), 100
    )
    views = views._replace(groups={"whole": views.pixels[mine]}, ids=views.ids[mine])
    step(BatchMaker(config, ranks, 100)(views, 0))
    # The queries' spread is a metric of each rank's own.
    ours, wanted = (each.snapshot() | {"meters": 0} for each in (step, alone))
    torch.testing.assert_close(ours, wanted, atol=1e-9, rtol=1e-9)


def a_layer_keeps_only_its_16_bit_input(ranks):
    x = torch.randn(8, 16, 12, 12).to(torch.bfloat16, memory_format=torch.channels_last)
    leaves = [each.requires_grad_() for each in (x, torch.ones(16), torch.zeros(16))]
    # This backend chooses what to keep for the backward pass as the real compiler does.
    compiled = torch.compile(grouped_batch_norm, backend="aot_eager", fullgraph=True)
    for layer in grouped_batch_norm, compiled:
        kept = []
        with torch.autograd.graph.saved_tensors_hooks(kept.append, lambda _: None):
            layer(*leaves, 2, 1e-5, ranks)
        assert x.nbytes <= sum(each.nbytes for each in kept) < 1.05 * x.nbytes


def on_each_rank(name):
    with join_ranks() as ranks:
        globals()[name](ranks)


@pytest.mark.slow
@pytest.mark.parametrize(
    "check",
    ["compiled_as_one_graph_it_gives_one_ranks_step", "a_layer_keeps_only_its_16_bit_input"],
)
def test_on_two_ranks(check):
    code = f"from tests.engine.models import test_synchronised as t; t.on_each_rank({check!r})"
    ranks = Forked.ranks([["--version"]] * 2, code)
    assert [rank.status() for rank in ranks] == [0, 0], ranks[0].output
