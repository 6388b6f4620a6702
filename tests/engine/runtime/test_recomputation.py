"""A backbone that takes each image on its own runs in parts when memory is short."""

import pytest
import torch

import mocofast
from mocofast import Config
from mocofast.engine.runtime import recomputation
from mocofast.engine.runtime.plan import Runtime
from tests.engine.steps import ALONE, build
from tests.support import V3, losses, tiny

FROZEN = V3 | {"model.freeze_bn": True}
DROPPING = FROZEN | {"model.arch": "timm/mobilenetv3_small_050", "model.drop_path": 0.3}


def saved_bytes(work):
    sizes = []
    hooks = (lambda tensor: sizes.append(tensor.nbytes) or tensor), (lambda tensor: tensor)
    with torch.autograd.graph.saved_tensors_hooks(*hooks):
        work()
    return sum(sizes)


@pytest.mark.parametrize("changes", [FROZEN, DROPPING], ids=["resnet", "stochastic depth"])
def test_in_float64_the_step_is_the_same_and_far_less_is_kept(changes):
    def results(views_at_a_time):
        step, make_batch, views = build(changes, torch.float64, recomputed_views=views_at_a_time)
        step(make_batch(views, 0))
        return step.tensors(), saved_bytes(lambda: step(make_batch(views, 1)))

    (whole, all_kept), (parts, few_kept) = results(None), results(8)
    assert few_kept < all_kept / 4
    for name, wanted in whole.items():
        assert (parts[name] - wanted).double().norm() <= 1e-9 * wanted.double().norm() + 1e-13, name


@pytest.mark.parametrize(
    ("gigabytes", "dtype", "changes", "views"),
    [
        (24, torch.float32, {}, 32),
        (16, torch.bfloat16, {}, 32),
        (80, torch.bfloat16, {}, None),
        (24, torch.float32, {"train.batch_size": 32}, None),
        (24, torch.float32, {"model.freeze_bn": False, "model.arch": "timm/regnety_008"}, None),
    ],
)
def test_the_readmes_job_fits_a_small_machine(monkeypatch, gigabytes, dtype, changes, views):
    monkeypatch.setattr(recomputation, "memory_of", lambda device: gigabytes * 10**9)
    config = Config.preset("adapt").override({"model.arch": "resnet50", **changes})
    assert recomputation.with_recomputation(Runtime(ALONE, dtype), config).recomputed_views == views


def test_a_run_takes_it_unasked_and_says_so(images, tmp_path, monkeypatch, capsys):
    changes = FROZEN | {"train.stop_at_step": 2}
    mocofast.pretrain(tiny(images, tmp_path / "roomy", changes))
    assert "computes them again" not in capsys.readouterr().err
    monkeypatch.setattr(recomputation, "memory_of", lambda device: 10**6)
    mocofast.pretrain(tiny(images, tmp_path / "tight", changes))
    assert "computes them again" in capsys.readouterr().err
    assert losses(tmp_path / "tight") == pytest.approx(losses(tmp_path / "roomy"), abs=1e-4)
