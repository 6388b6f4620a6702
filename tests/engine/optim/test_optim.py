import sys
from types import SimpleNamespace

import pytest
import torch

from mocofast import Config, TrainingError
from mocofast.engine.optim.loss_scale import LossScale
from mocofast.engine.optim.schedule import learning_rate
from tests.engine.steps import ALONE, build


def test_fp16_overflows_count_only_at_the_lowest_scale():
    scale, good, bad = LossScale(True, ALONE.device), torch.tensor(True), torch.tensor(False)
    for _ in range(16):
        scale.update(bad)
    assert (scale.value, scale.bad_streak) == (1, 0)
    scale.update(bad)
    assert (scale.value, scale.bad_streak) == (1, 1)
    for _ in range(1999):
        scale.update(good)
    assert (scale.value, scale.bad_streak) == (1, 0)
    scale.update(good)
    assert scale.value == 2


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_mixed_precision_keeps_fp32_weights_and_follows_fp32(dtype):
    def train(dtype):
        step, make_batch, views = build({"moco.momentum": 0.999, "data.image_size": 17}, dtype)
        step.tensors()["loss_scale"].fill_(16)
        before = step.snapshot()
        step(make_batch(views, 0))
        return step, {name: tensor - before[name] for name, tensor in step.snapshot().items()}

    (step, moved), (_, wanted) = train(dtype), train(torch.float32)
    torch.testing.assert_close(moved["meters"][0], wanted["meters"][0], rtol=0.05, atol=0)
    lengths = (state["query.head.2.bias"].norm() for state in (moved, wanted))
    torch.testing.assert_close(*lengths, rtol=0.2, atol=0)
    assert moved["key.head.2.weight"].dtype == torch.float32 and moved["key.head.2.weight"].any()
    for encoder in step.encoders.values():
        assert torch.equal(encoder.copy, encoder.weights.to(dtype))


def test_the_apex_adapter_on_a_stand_in_with_apexs_signature(monkeypatch):
    class FusedSGD(torch.optim.SGD):
        def __init__(self, params, lr, momentum=0, dampening=0, weight_decay=0, nesterov=False):
            super().__init__(params, lr, momentum, dampening, weight_decay, nesterov)

    monkeypatch.setitem(sys.modules, "apex.optimizers", SimpleNamespace(FusedSGD=FusedSGD))
    states = []
    for optimizer in ("apex", "torch"):
        step, make_batch, views = build(dtype=torch.float64, optimizer=optimizer)
        for number in range(2):
            step(make_batch(views, number))
        states.append(step.snapshot())
    torch.testing.assert_close(*states)


def test_schedules():
    def rates(config, *epochs):
        return [learning_rate(config, round(10 * epoch), 10) for epoch in epochs]

    v1, v2 = Config.preset("v1"), Config.preset("v2")
    assert rates(v1, 0, 119.9, 120, 160) == pytest.approx([0.03, 0.03, 0.003, 0.0003])
    assert rates(v2, 0, 0.9, 100) == pytest.approx([0.03, 0.03, 0.015])
    scaled = v1.override({"train.batch_size": 128, "optim": {"scale_lr": True, "warmup_epochs": 2}})
    assert rates(scaled, 0.9, 5) == pytest.approx([0.0075, 0.015])


@pytest.mark.parametrize("name", ["head.0.weight", "backbone.conv1.weight", "backbone.bn1.bias"])
def test_a_parameter_without_a_gradient_is_an_error(name):
    step, make_batch, views = build()
    step(make_batch(views, 0))
    step.encoders["query"]._encoder.get_parameter(name).requires_grad_(False)
    with pytest.raises(TrainingError, match=f"1 of .* no gradient, such as {name}"):
        step(make_batch(views, 1))
