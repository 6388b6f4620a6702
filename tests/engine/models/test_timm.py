"""Small models stand for their families. timm builds them from the large ones' classes."""

from functools import partial

import pytest
import timm
import torch
from timm.layers import DropPath
from timm.models import _registry
from torch import nn

import mocofast
from mocofast.engine.models.admission import require_trainable
from mocofast.engine.models.pretraining_layers import HashedDropout, PassContext
from mocofast.engine.runtime.choices import Choices
from mocofast.engine.runtime.hardware import H100
from mocofast.engine.runtime.plan import plan_runtime
from mocofast.engine.training.batch import BatchMaker
from tests.engine.steps import ALONE, build
from tests.forked import Forked
from tests.support import V3, assert_same_tensors, cli, flags, losses, newest, tiny

FAMILIES = {
    "test_vit": {"model.drop_path": 0.2, "optim.name": "adamw", **V3},
    "test_convnext": {"model.drop_path": 0.2, "optim.name": "adamw"},
    "mobilenetv3_small_050": {"model.drop_path": 0.2},
    "test_nfnet": {"optim.name": "lars", "moco.mechanism": "end_to_end"},
    "test_mambaout": {"moco.mechanism": "memory_bank"},
    "levit_128s": {"data.image_size": 64},
}
WITH_BN = {"model.arch": "timm/mobilenetv3_small_050", "model.drop_path": 0.3}


@pytest.mark.slow
@pytest.mark.parametrize("name", FAMILIES)
def test_a_family_trains_resumes_evaluates_and_goes_back_to_timm(
    images, val_images, tmp_path, name
):
    recipe = {"model.arch": f"timm/{name}", **FAMILIES[name]}
    for out, stop in ("start", 0), ("whole", 3), ("parts", 1), ("parts", 3):
        mocofast.pretrain(tiny(images, tmp_path / out, recipe | {"train.stop_at_step": stop}))
    start, whole, parts = (newest(tmp_path / out)["tensors"] for out in ("start", "whole", "parts"))
    assert_same_tensors(whole, parts)
    trained = [name for name in whole if name.startswith("query.backbone.") and "idx" not in name]
    assert sum(torch.equal(whole[name], start[name]) for name in trained) < 0.1 * len(trained)

    sets = "--train", val_images, "--val", val_images, "--workers=0"
    assert cli("eval", "knn", tmp_path / "whole", *sets)["images"] == 37
    cli("export", tmp_path / "whole", "--format=timm", "--out", tmp_path / "timm")
    theirs = timm.create_model(f"local-dir:{tmp_path / 'timm'}", pretrained=True).eval()
    probe = torch.randn(2, *timm.data.resolve_model_data_config(theirs)["input_size"])
    for source in ("whole", "timm"):
        ours = mocofast.load_backbone(tmp_path / source)
        torch.testing.assert_close(theirs(probe), ours(probe), atol=1e-4, rtol=0)


def test_its_batch_norm_takes_each_group_as_timms_own_would():
    step, make_batch, views = build({"model.arch": "timm/mobilenetv3_small_050"}, torch.float64)
    encoder, batch = step.encoders["query"], make_batch(views, 0)
    plain = timm.create_model("mobilenetv3_small_050", num_classes=0).double()
    weights = {n.removeprefix("backbone."): t for n, t in encoder.tensors().items()}
    plain.load_state_dict(weights, strict=False)
    for module in plain.modules():
        module.momentum = None  # The plain average over the groups.
    features = torch.cat([plain(group) for group in encoder._normalize(batch.queries).split(8)])
    wanted = nn.functional.normalize(encoder._encoder.head(features))
    torch.testing.assert_close(encoder(batch.queries, batch.dropout_seeds[0]), wanted)
    encoder.running_statistics.copy_(encoder.take_statistics())
    for name, statistic in plain.named_buffers():
        if "running" in name:
            torch.testing.assert_close(encoder.tensors()[f"backbone.{name}"], statistic)


def test_two_ranks_drop_the_same_paths_as_one(images, tmp_path):
    recipe = WITH_BN | {"train.stop_at_step": 2, "moco.bn_group_size": 16}
    ranks = Forked.ranks([["pretrain", *flags(images, tmp_path / "two", recipe)]] * 2)
    for out, rate in ("one", 0.3), ("none", 0.0):
        mocofast.pretrain(tiny(images, tmp_path / out, recipe | {"model.drop_path": rate}))
    assert [rank.status() for rank in ranks] == [0, 0]
    assert losses(tmp_path / "two") == pytest.approx(losses(tmp_path / "one"), abs=1e-3)
    assert losses(tmp_path / "none") != pytest.approx(losses(tmp_path / "one"), abs=1e-3)


def test_dropout_has_the_right_rate_and_follows_the_seed_the_step_and_the_layer():
    def mask(seed=0, step=0, layer=0, role=0, dims=None):
        config = tiny(
            changes={"train.seed": seed, "train.batch_size": 4096, "moco.queue_size": 4096}
        )
        noise = torch.from_numpy(BatchMaker(config, ALONE, 1)._dropout_seeds(step)[role])
        return HashedDropout(0.25, dims, True, layer, PassContext(seeds=noise))(
            torch.ones(4096, 64)
        )

    first = mask()
    assert first.unique().tolist() == pytest.approx([0, 4 / 3]) and torch.equal(first, mask())
    assert (first.mean(0) - 1).abs().max() < 0.04 and (first.mean(1) - 1).abs().max() < 0.4
    others = mask(seed=1), mask(step=1), mask(layer=1), mask(role=1)
    for other in (*others, first.roll(1, 0), first.roll(1, 1)):
        assert torch.corrcoef(torch.stack([first.flatten(), other.flatten()]))[0, 1].abs() < 0.01
    paths = mask(dims=1)
    assert not paths.std(1).any() and paths.mean() == pytest.approx(1, abs=0.04)
    assert first[0, :4].bool().tolist() == [True, True, False, True]  # Stored runs depend on it.


@pytest.mark.slow
def test_it_compiles_as_one_graph_and_gives_the_same_step(monkeypatch):
    assert plan_runtime(tiny(changes=WITH_BN), ALONE, H100).kernels >= {"sgd", "info_nce"}
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="eager", fullgraph=True))
    states = []
    for backbone in ("torch", "compiled"):
        step, make_batch, views = build(WITH_BN, torch.float64, choices=Choices(backbone=backbone))
        for number in range(2):
            step(make_batch(views, number))
        states.append(step.snapshot())
    torch.testing.assert_close(*states, atol=1e-9, rtol=1e-9)


def test_a_gpu_compiles_all_but_our_resnets(monkeypatch):
    monkeypatch.setattr("mocofast.engine.runtime.plan.INTERPRETED", False)

    def planned(changes):
        runtime = plan_runtime(mocofast.Config().override(changes), ALONE, H100)
        return (
            runtime.choices.backbone,
            "batch_norm" in runtime.kernels,
            runtime.choices.fold_stage_1,
        )

    assert planned({"model.arch": "timm/resnet50.a1_in1k"}) == ("torch", True, True)
    for changes in WITH_BN, {"model.freeze_bn": True}, WITH_BN | {"model.arch": "timm/resnet50"}:
        assert planned(changes) == ("compiled", False, False)


class Odd(nn.Module):
    def __init__(self, fault):
        super().__init__()
        self.fault, self.num_features = fault, 4
        self.conv, self.norm, self.path = nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4), DropPath(0.5)
        self.register_buffer("calls", torch.zeros(()))
        self.extra = {
            "unused": nn.Linear(1, 1),
            "tied": self.conv,
            "3d": nn.BatchNorm3d(4),
        }.get(fault)

    def forward(self, x):
        x = self.path(self.norm(self.conv(x)))
        self.calls += self.fault == "counts"
        x = self.norm(x) if self.fault == "twice" else x
        x = nn.functional.dropout(x) if self.fault == "random" else x
        return x if self.fault == "map" else x.mean((2, 3))


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("unused", "do not depend on extra.weight"),
        ("tied", "uses extra.bias in two places"),
        ("3d", "extra is a BatchNorm3d"),
        ("counts", "changes calls"),
        ("twice", "each of its BatchNorm layers once"),
        ("random", "draws random numbers"),
        ("map", "one vector of features"),
    ],
)
def test_what_cannot_work_is_refused_by_name(monkeypatch, fault, cause):
    models = {"odd": lambda **_: Odd(fault), "sound": lambda **_: Odd(None)}
    for name, make in models.items():
        monkeypatch.setitem(_registry._model_entrypoints, name, make)
    require_trainable(tiny(changes={"model.arch": "timm/sound"}))
    with pytest.raises(mocofast.UsageError, match=f"timm/odd cannot be pretrained: .*{cause}"):
        require_trainable(tiny(changes={"model.arch": "timm/odd"}))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model.arch": "timm/convnext_tinny"}, "Did you mean convnext_tiny"),
        ({"model.arch": "timm/test_convnext", "data.image_size": 17}, "fails on images of 17 px"),
        ({"model.arch": "timm/vgg11", "model.drop_path": 0.1}, "drop_path_rate"),
        ({"model.arch": "vit_small", "model.stem": "cifar"}, "no cifar stem"),
        ({"model.drop_path": 0.1}, "Use timm/resnet18"),
        ({"model.arch": "auto"}, "Set --model.init"),
    ],
)
def test_so_is_a_mistake_in_its_keys(images, tmp_path, changes, cause):
    with pytest.raises(mocofast.UsageError, match=cause):
        mocofast.pretrain(tiny(images, tmp_path / "run", changes))
    assert not (tmp_path / "run").exists()
