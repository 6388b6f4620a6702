import pytest
import torch

from mocofast import UsageError
from mocofast.engine.runtime.choices import Choices
from tests.engine.steps import build
from tests.support import assert_same_tensors, shallow_resnet50


@pytest.mark.parametrize(
    ("mechanism", "fault"),
    [
        ("moco", "query"),
        ("moco", "key"),
        ("moco", "gradient"),
        ("memory_bank", "query"),
        ("end_to_end", "query"),
    ],
)
def test_a_non_finite_step_changes_nothing(mechanism, fault):
    step, make_batch, views = build({"moco.mechanism": mechanism})
    step(make_batch(views, 0))
    before = step.snapshot()
    if fault == "gradient":
        hook = step.encoders["query"].parameters[5].register_hook(lambda g: g + torch.inf)
    else:
        layer = step.encoders[fault]._encoder.backbone.layer2[0].conv1
        hook = layer.register_forward_hook(lambda module, inputs, output: output * torch.nan)
    step(make_batch(views, 1))
    before["meters"][4] += 1
    assert_same_tensors(step.snapshot(), before)
    assert step.loss_scale.bad_streak == 1

    hook.remove()
    step(make_batch(views, 2))
    assert step.loss_scale.bad_streak == 0 and step.meters.read().good_steps == 2


def test_in_float64_a_folded_resnet50_step_equals_the_plain_one(monkeypatch):
    shallow_resnet50(monkeypatch, width=0.25)
    sizes = {"train.batch_size": 8, "moco.bn_group_size": 4, "data.image_size": 40}

    def results(stages):
        choices = Choices().with_folded_stages(stages)
        changes = sizes | {"model.arch": "resnet50", "optim.weight_decay": 0}
        step, make_batch, views = build(changes, torch.float64, choices=choices)
        step(make_batch(views, 0))
        return step.tensors()  # `meters` has the loss, and `velocity` is now the gradient.

    plain, folded = results(()), results((1, 2, 3, 4))
    assert not torch.equal(plain["queue"], folded["queue"])
    for name, wanted in plain.items():
        if wanted.is_floating_point():
            assert (folded[name] - wanted).norm() <= 1e-9 * wanted.norm(), name


def test_restoring_is_strict_unless_asked():
    step, _, _ = build()
    whole = step.snapshot()
    partial = {"queue": torch.zeros_like(whole["queue"])}
    for saved, cause in [
        (partial, "missing: .* such as query.head"),
        (whole | partial | {"extra": whole["queue"]}, "unknown: 1, such as extra"),
        (whole | {"queue": whole["queue"][:1]}, "another shape: 1, such as queue"),
    ]:
        with pytest.raises(UsageError, match=cause):
            step.restore(saved)
    assert_same_tensors(step.snapshot(), whole)
    step.restore(partial, allow_missing=True)
    assert_same_tensors(step.snapshot(), whole | partial)
