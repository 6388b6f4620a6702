"""A preset's values follow the dataset and the batch, and a named key never does."""

import pickle
from dataclasses import asdict, replace

import pytest
import torch
import yaml

import mocofast
from mocofast import Config
from mocofast.cli import main
from mocofast.engine.config import PRESETS, flatten
from mocofast.engine.metrics.health import config_warnings
from mocofast.engine.optim.schedule import learning_rate
from tests.forked import Forked
from tests.support import cli, losses, newest, rows

IMAGENET = 1_281_167
SMALL = "--model.arch=resnet18", "--data.image_size=32", "--data.workers=0", "--train.log_every=1"


def peak_rate(config, steps_per_epoch):
    steps = range(config.train.epochs * steps_per_epoch)
    return max(learning_rate(config, step, steps_per_epoch) for step in steps)


@pytest.mark.parametrize("name", PRESETS)
def test_a_preset_stays_exact_on_the_data_that_it_was_made_for(name):
    images = {"adapt": 10_000, "v1": IMAGENET, "v2": IMAGENET, "v3": IMAGENET}.get(name, 50_000)
    assert Config.preset(name).fitted(images) == Config.preset(name).fitted(IMAGENET)
    # Reducing large images changes no crop's size or place, and every new run does it.
    assert Config.preset(name).fitted(IMAGENET) == Config.preset(name).override(
        {"data.oversampling": 1}
    )


@pytest.mark.parametrize("name", PRESETS)
@pytest.mark.parametrize("images", [9, 50, 200, 300, 5000])
def test_every_preset_fits_a_small_dataset(name, images):
    preset = Config.preset(name)
    config = preset.fitted(images)
    batch = config.train.batch_size
    assert batch <= images and list(config_warnings(config, images)) == []
    per_image = peak_rate(preset, 2) / preset.train.batch_size
    assert peak_rate(config, 2) / batch == pytest.approx(per_image)
    if name == "adapt":
        steps_per_epoch = images // batch
        assert 150 <= steps_per_epoch * config.train.epochs < 200
        assert 30 <= steps_per_epoch * config.optim.head_only_epochs < 50


@pytest.mark.parametrize(
    ("name", "named", "images", "expected"),
    [
        ("v2", {}, 300, {"train.batch_size": 32, "moco.bn_group_size": 16, "moco.queue_size": 128}),
        ("v2", {"train.batch_size": 100}, IMAGENET, {"moco.bn_group_size": 25}),
        ("v2", {"train.batch_size": 1024}, IMAGENET, {"optim.warmup_epochs": 5}),
        ("v2", {"train.batch_size": 32}, IMAGENET, {"moco.bn_group_size": 16}),
        ("v2", {"moco.bn_group_size": 24}, 200, {"train.batch_size": 48}),
        ("v2", {"moco.queue_size": 64, "moco.symmetric": True}, 5000, {"train.batch_size": 32}),
        ("v2", {"moco.queue_size": 65536, "optim.lr": 0.03}, 300, {"optim.scale_lr": False}),
        ("cifar10", {"train.batch_size": 8192}, 50_000, {"moco.queue_size": 8192}),
        ("v3", {"train.epochs": 4}, IMAGENET, {"optim.warmup_epochs": 2}),
        ("adapt", {"train.batch_size": 256}, 300, {"train.epochs": 150}),
        ("adapt", {"train.epochs": 5}, 300, {"optim.head_only_epochs": 2}),
        ("adapt", {"train.epochs": 1}, IMAGENET, {"optim.head_only_epochs": 0}),
    ],
    ids=str,
)
def test_the_rest_follows_a_named_key(name, named, images, expected):
    values = flatten(asdict(Config.preset(name).override(named).fitted(images)))
    assert values.items() >= (named | expected).items()


def test_a_key_stays_named_however_the_config_is_passed_on():
    config = Config().override({"train.batch_size": 256})
    config = replace(config, moco=replace(config.moco, queue_size=512))
    fitted = pickle.loads(pickle.dumps(config)).override({"train.epochs": 3}).fitted(300)
    assert (fitted.train.batch_size, fitted.moco.queue_size) == (256, 512)
    assert Config().override(asdict(Config())).fitted(300) == Config()


def test_a_derived_value_is_kept_but_is_not_named():
    asked = Config.preset("adapt").override({"train.seed": 3, "model.arch": "auto"})
    found = {"model.arch": "resnet18", "data.channels": 1, "augment.mean": (0.3,)}
    config = asked.derive(found).fitted(300).override({"train.epochs": 2})
    assert config.named == {"train.seed": 3, "model.arch": "resnet18", "train.epochs": 2}
    assert flatten(asdict(config)).items() >= found.items()
    assert not found.keys() & config.followed().keys()
    assert config.override({"augment.mean": (0.4,)}).augment.mean == (0.4,)
    changed = replace(config, augment=replace(config.augment, mean=(0.4,)))
    assert changed.fitted(400).named["augment.mean"] == (0.4,)


def test_what_is_named_does_not_depend_on_what_the_rules_would_give_now(monkeypatch):
    config = Config().override({"train.seed": 3}).fitted(300)
    monkeypatch.setattr("mocofast.engine.fitting._STEPS_AN_EPOCH", 2)
    assert Config().fitted(300).train.batch_size != config.train.batch_size
    assert config.named == {"train.seed": 3}


@pytest.mark.parametrize(("name", "key"), [("v3-cpu", "zero_init_residual"), ("cifar10", "stem")])
def test_a_presets_key_that_does_not_apply_is_dropped(name, key):
    preset = Config.preset(name)
    other = preset.override({"model.arch": "timm/test_vit"})
    assert getattr(other.model, key) == getattr(Config().model, key)
    assert other.override({"model.arch": "resnet18"}) == preset
    with pytest.raises(mocofast.UsageError):
        other.override({f"model.{key}": getattr(preset.model, key)})


def test_a_preset_for_small_images_also_runs_where_they_do_not_fit(images, tmp_path, monkeypatch):
    monkeypatch.setattr("mocofast.data.cache.room.memory_limit", lambda: 1000)
    words = "pretrain", "--preset=v3-cpu", f"--data.path={images}", "--train.stop_at_step=0", *SMALL
    assert main([*words, f"--out={tmp_path}/named", "--data.backend=memory"]) == 2
    cli(*words, "--out", tmp_path / "run")
    assert newest(tmp_path / "run")["config"]["data"]["backend"] == "auto"


def test_a_run_shows_what_followed_and_any_ranks_take_the_same(images, tmp_path, capsys):
    (tmp_path / "c.yaml").write_text("moco: {queue_size: 48}")
    words = ["pretrain", f"--config={tmp_path}/c.yaml", f"--data.path={images}", *SMALL]
    words += ["--train.stop_at_step=1", "--train.precision=fp32"]
    ranks = Forked.ranks([[*words, f"--out={tmp_path}/two"]] * 2)
    one = cli(*words, "--out", tmp_path / "one")
    shown = capsys.readouterr().err
    assert "train.batch_size from 256 to 16, to suit a dataset of 100 images" in shown
    assert "queue_size" not in shown
    assert "optim.lr from 0.03 to 0.00187, to suit a batch of 16" in shown
    assert rows(tmp_path / "one")[0]["lr"] == pytest.approx(0.03 * 16 / 256)
    assert len(newest(tmp_path / "one")["tensors"]["queue"]) == 48

    assert [rank.status() for rank in ranks] == [0, 0]
    assert losses(tmp_path / "two") == pytest.approx(losses(tmp_path / "one"), abs=1e-4)
    before = rows(tmp_path / "two", "knn.jsonl")[0]
    assert before == rows(tmp_path / "one", "knn.jsonl")[0] and before["top1"] == one["knn_before"]


def test_a_stored_run_keeps_values_that_would_now_follow(images, tmp_path):
    """As a release made it: the queue and the rate of the preset, at another batch."""
    words = "pretrain", "--preset=cifar10-cpu", f"--data.path={images}", f"--out={tmp_path}", *SMALL
    then = "--moco.queue_size=4096", "--optim.scale_lr=false", "--moco.bn_group_size=32"
    cli(*words, *then, "--train.batch_size=32", "--train.stop_at_step=0")
    (checkpoint,) = tmp_path.glob("checkpoints/*")
    torch.save({k: v for k, v in torch.load(checkpoint).items() if k != "history"}, checkpoint)
    cli(*words, "--train.batch_size=32", "--train.stop_at_step=1")
    assert rows(tmp_path)[0]["lr"] == 0.06 and len(newest(tmp_path)["tensors"]["queue"]) == 4096


def test_headless_weights_take_adapt_unless_a_recipe_was_asked_for(images, tmp_path, capsys):
    def start(out, init, *words):
        words = *SMALL, *words, f"--data.path={images}", "--train.stop_at_step=0"
        cli("pretrain", "--out", tmp_path / out, f"--model.init={init}", *words)
        said = "takes --preset adapt" in capsys.readouterr().err
        stored = yaml.safe_load((tmp_path / out / "config.yaml").read_text())
        return stored["moco"]["mechanism"], said

    start("source", "")
    torch.save(mocofast.load_backbone(tmp_path / "source").state_dict(), tmp_path / "bare.pt")
    (tmp_path / "c.yaml").write_text("train: {seed: 1}")
    assert start("bare", tmp_path / "bare.pt") == ("v3", True)
    assert start("bare", tmp_path / "bare.pt") == ("v3", False)
    assert start("whole", tmp_path / "source") == ("moco", False)
    assert start("preset", tmp_path / "bare.pt", "--preset=v2") == ("moco", False)
    assert start("file", tmp_path / "bare.pt", f"--config={tmp_path}/c.yaml") == ("moco", False)

    keys = {"data.path": images, "data.image_size": 32, "train.stop_at_step": 0, "data.workers": 0}
    keys |= {"model.init": tmp_path / "bare.pt", "out": tmp_path / "python"}
    assert mocofast.pretrain(Config().override(keys)).total_steps == 150
