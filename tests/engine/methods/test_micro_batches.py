import pytest
import torch

import mocofast
from mocofast import Config
from mocofast.bench.audit.step_audit import trace_step
from mocofast.engine.training.step import TrainStep
from tests.engine.steps import build
from tests.support import V3, tiny

SIZES = {"train.batch_size": 12, "moco.bn_group_size": 4}


@pytest.mark.parametrize(
    "changes",
    [
        {"moco.symmetric": True},
        {"moco.mechanism": "memory_bank", "moco.symmetric": True},
        V3
        | {
            "optim.name": "lars",
            "model.arch": "timm/mobilenetv3_small_050",
            "model.drop_path": 0.3,
        },
    ],
    ids=["moco", "memory bank", "v3 with stochastic depth"],
)
def test_in_float64_they_give_the_whole_batchs_steps(changes):
    def results(micro_batch_size):
        keys = changes | SIZES | {"train.micro_batch_size": micro_batch_size}
        step, make_batch, views = build(keys, torch.float64)
        for number in range(2):
            step(make_batch(views, number))
        step.meters.tensor[1] = (
            0  # A key may be among the negatives, and rounding then picks top-1.
        )
        return step.tensors(), len(step.networks.micro_batches)

    (whole, one), (parts, three) = results(None), results(8)  # 8 does not divide 12, but 4 does.
    assert (one, three) == (1, 3)
    for name, wanted in whole.items():
        assert (parts[name] - wanted).double().norm() <= 1e-9 * wanted.double().norm() + 1e-13, name


def test_they_lower_the_peak_of_memory_and_send_each_gradient_once():
    config = Config().override({"train.batch_size": 128, "model.arch": "resnet18"})
    whole, parts = (
        trace_step(config.override({"train.micro_batch_size": size}), 2)[1] for size in (None, 32)
    )
    assert parts.peak_bytes < 0.7 * whole.peak_bytes
    assert parts.collectives == whole.collectives and parts.host_waits == []


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"train.micro_batch_size": 12}, "would change BatchNorm's statistics"),
        ({"train.micro_batch_size": 8, "moco.mechanism": "end_to_end"}, "change the gradient"),
        (V3 | {"train.micro_batch_size": 8}, "would change BatchNorm's statistics"),
    ],
)
def test_those_that_would_change_the_mathematics_are_refused(images, tmp_path, changes, cause):
    with pytest.raises(mocofast.UsageError, match=cause):
        mocofast.pretrain(tiny(images, tmp_path, changes))


def test_running_out_of_memory_names_them(images, tmp_path, monkeypatch):
    def too_large(*args):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(TrainStep, "__call__", too_large)
    with pytest.raises(mocofast.TrainingError, match=r"train\.micro_batch_size"):
        mocofast.pretrain(tiny(images, tmp_path))
