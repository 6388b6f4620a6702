"""A compiled backbone at start-up. The faults are planted in stand-ins for the compiler."""

from functools import partial

import pytest
import torch

from mocofast.engine.distributed.ranks import join_ranks
from mocofast.engine.runtime.choices import Choices
from mocofast.engine.training.batch import BatchMaker
from mocofast.engine.training.step import TrainStep
from tests.engine.steps import ALONE, checked_with
from tests.forked import Forked
from tests.support import V3, tiny

CNN = {"model.arch": "timm/test_efficientnet", "model.drop_path": 0.2, "train.kernels": "torch"}
COMPILED = Choices(backbone="compiled")


def faithful(backbone, **_):
    return backbone


def no_compiler(backbone, **_):
    def run(images):
        raise RuntimeError("No working C++ compiler\nwas found")

    return run


def failing_backward(backbone, **_):
    backbone.conv_head.weight.register_hook(no_compiler(backbone))
    return backbone


def zeroed_gradient(backbone, **_):
    backbone.conv_stem.weight.register_hook(torch.zeros_like)
    return backbone


def lost_last_image(backbone, **_):
    return lambda images: backbone(images).index_fill(0, torch.tensor(len(images) - 1), 0)


def wrong_keys(backbone, **_):
    return lambda images: backbone(images) * (1 if torch.is_grad_enabled() else torch.nan)


def swapped_statistics(backbone, **_):
    def run(images):
        features = backbone(images)
        backbone.bn1.moments = backbone.bn1.moments.flip(1)
        return features

    return run


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize(
    ("compiler", "named"),
    [
        (no_compiler, "RuntimeError: No working C++ compiler was found"),
        (failing_backward, "RuntimeError: No working"),
        (zeroed_gradient, "gradient of backbone.conv_stem.weight"),
        (lost_last_image, "output is off by"),
        (wrong_keys, "output is off by nan"),
        (swapped_statistics, "state of BatchNorm layer 1 "),
    ],
)
def test_one_that_fails_or_is_wrong_is_replaced(monkeypatch, compiler, named, precision):
    monkeypatch.setattr(torch, "compile", compiler)
    runtime = checked_with(tiny(changes=CNN | {"train.precision": precision}), ALONE, COMPILED)
    assert runtime.choices.backbone == "torch"
    assert "FAILED" in runtime.notes[-1] and named in runtime.notes[-1]


def test_a_right_one_stays_and_the_step_does_not_compile_it_again(monkeypatch):
    graphs = []

    def backend(graph, _):
        graphs.append(graph)
        return graph.forward

    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend))
    config = tiny(changes=CNN | {"train.precision": "bf16", "train.micro_batch_size": 8})
    generator_state = torch.get_rng_state()
    runtime = checked_with(config, ALONE, COMPILED)
    assert runtime.choices.backbone == "compiled" and runtime.notes == ()
    assert torch.equal(generator_state, torch.get_rng_state())
    assert len(graphs) == 2  # The queries' pass, and the keys'.

    step, make_batch = TrainStep(config, runtime, 100), BatchMaker(config, ALONE, 100)
    for number in range(2):
        step(make_batch(make_batch.random_views(), number))
    assert len(graphs) == 2


def fail_on_the_second_rank():
    with join_ranks(timeout_s=60) as ranks:
        torch.compile = faithful if ranks.leads else no_compiler
        runtime = checked_with(tiny(changes=CNN | V3), ranks, COMPILED)
        assert runtime.choices.backbone == "torch" and "No working" in runtime.notes[-1]
        assert ranks.mean(torch.tensor(float(ranks.rank))) == 0.5


def test_under_synchronised_batch_norm_one_ranks_failure_replaces_it_on_all():
    code = "from tests.engine.training import test_backbone_check as t; t.fail_on_the_second_rank()"
    ranks = Forked.ranks([["--version"]] * 2, code)
    assert [rank.status() for rank in ranks] == [0, 0], ranks[0].output
