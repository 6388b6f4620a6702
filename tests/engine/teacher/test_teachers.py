"""Teachers and students of every kind, and what a run says of its teacher."""

import shutil

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from torch import nn

import mocofast
from mocofast.cli import main
from tests.engine.teacher.teachers import (
    PATCHES,
    Patches,
    assert_features,
    distil,
    files_of,
    keys,
    plain_features,
    seeded,
    targets,
    words,
)
from tests.support import cli, losses, newest, rows, shallow_resnet50

ONE_STEP = {"train.stop_at_step": 1}
STATED = {"mean": (0.5, 0.4, 0.3), "std": (0.2, 0.2, 0.2)}


@pytest.fixture
def dinov2(tmp_path):
    from tests.engine.weights.test_transformers import saved_classifier

    return saved_classifier("dinov2", tmp_path / "dinov2")


def class_token(folder):
    from tests.engine.weights.test_transformers import their_features

    module = nn.Module()
    module.forward = lambda images: their_features(folder, images)
    return module


def test_a_teacher_alone_selects_the_preset_and_keeps_its_own_input(images, dinov2, tmp_path):
    changes = ONE_STEP | {"model.teacher": dinov2, "model.teacher_size": "", "data.image_size": 24}
    _, _, *flags = words(images, tmp_path / "run", changes)
    cli("pretrain", *flags)
    stored = newest(tmp_path / "run")
    assert stored["history"]["preset"] == "distill" and stored["config"]["moco"]["dim"] == 24
    assert stored["config"]["model"]["teacher_size"] == 224
    wanted = plain_features(class_token(dinov2), files_of(images), size=224, **STATED)
    assert_features(targets(tmp_path / "run"), wanted)


def test_an_rgb_teacher_sees_grey_images_as_a_viewer_does(images, dinov2, tmp_path):
    (tmp_path / "grey").mkdir()
    for number, file in enumerate(files_of(images)[::3]):
        Image.open(file).convert("L").save(tmp_path / f"grey/{number}.png")
    changes = ONE_STEP | {"model.teacher": dinov2, "data.channels": 1}
    distil(tmp_path / "grey", tmp_path / "run", changes)
    wanted = plain_features(class_token(dinov2), files_of(tmp_path / "grey"), **STATED)
    assert_features(targets(tmp_path / "run"), wanted)


@pytest.mark.parametrize("preset", ["distill", "distill-dense"])
def test_an_rgb_teacher_adapts_to_other_bands(trained, tmp_path, preset):
    (tmp_path / "tiles").mkdir()
    for number, tile in enumerate(np.random.default_rng(0).integers(4000, size=(16, 40, 40, 5))):
        np.save(tmp_path / f"tiles/{number}.npy", tile.astype(np.uint16))
    distil(
        tmp_path / "tiles", tmp_path / "run", {"model.teacher": trained, "data.channels": 5}, preset
    )
    assert np.isfinite(losses(tmp_path / "run")).all()


def test_a_plain_state_dict_needs_its_architecture_and_is_at_most_224_px(images, tmp_path, capfd):
    arch = "vit_tiny_patch16_384"
    torch.save(timm.create_model(arch, depth=1, num_classes=0).state_dict(), tmp_path / "t.pth")
    changes = {"model.teacher": tmp_path / "t.pth", "model.teacher_size": ""}
    assert main(words(images, tmp_path / "run", changes)) == 2
    assert "--model.teacher_arch" in capfd.readouterr().err
    changes |= {"model.teacher_arch": f"timm/{arch}(depth=1)", "train.stop_at_step": 0}
    distil(images, tmp_path / "run", changes)
    assert newest(tmp_path / "run")["config"]["model"]["teacher_size"] == 224


@pytest.mark.parametrize("preset", ["distill", "distill-dense"])
@pytest.mark.parametrize("student", ["timm/test_convnext", "timm/test_vit", "dinov2", "resnet50"])
def test_any_student_learns(images, tmp_path, request, monkeypatch, student, preset):
    shallow_resnet50(monkeypatch, width=0.25)
    changes = {"model.arch": student, "train.epochs": 6, "data.image_size": 64}
    if student == "dinov2":
        changes |= {"model.arch": "", "model.init": request.getfixturevalue("dinov2")}
    distil(images, tmp_path / "run", changes, preset)
    assert np.mean(losses(tmp_path / "run")[-3:]) < 0.9 * losses(tmp_path / "run")[1]


def test_a_module_from_python_is_left_as_it_was(images, tmp_path):
    teacher, student = nn.Sequential(seeded(), nn.Dropout()).train(), nn.Sequential(Patches())
    given = {"teacher": teacher, "backbone": student, "transform": nn.Sequential()}
    distil(images, tmp_path / "run", ONE_STEP | {"model.arch": ""}, **given)
    assert teacher.training and all(weight.requires_grad for weight in teacher.parameters())
    assert_features(targets(tmp_path / "run"), plain_features(teacher, files_of(images)))


class Noisy(Patches):
    def forward(self, images):
        return super().forward(images) + torch.rand(1)


@pytest.mark.parametrize(
    ("changes", "preset", "teacher", "cause"),
    [
        ({"model.teacher": ""}, "distill", None, "Set --model.teacher"),
        ({}, "v2", None, "would not use model.teacher"),
        ({"moco.dim": 128}, "distill", None, "moco.dim is 128, and the teacher .* needs 12"),
        ({"model.teacher": "nowhere.pt"}, "distill", None, "model.teacher cannot be loaded"),
        ({"model.teacher": PATCHES}, "distill", Patches(), "Give one of them"),
        ({}, "distill", Noisy(), "other features for the same image"),
        ({}, "distill", nn.Identity(), r"gives \[1, 3, 48, 48\]"),
        ({}, "distill", nn.Linear(3, 3), "fails on images of 48 px"),
        ({}, "distill-dense", nn.Sequential(Patches()), "gives no feature maps"),
    ],
)
def test_a_mistake_is_named_before_a_file_is_written(
    images, tmp_path, changes, preset, teacher, cause
):
    with pytest.raises(mocofast.UsageError, match=cause):
        distil(images, tmp_path / "run", changes, preset, teacher=teacher)
    assert list(tmp_path.iterdir()) == []


def test_a_checkpoint_alone_never_imports_its_teacher(images, tmp_path, capfd):
    distil(images, tmp_path / "run", ONE_STEP, "distill-dense")
    assert main(["pretrain", "--out", str(tmp_path / "run")]) == 2
    assert f"repeat it: --model.teacher {PATCHES}" in capfd.readouterr().err


def test_features_that_overflow_are_refused(images, tmp_path):
    teacher = seeded(activation=lambda x: (4000 * x).exp().clamp_max(1e38) * 1e3)
    with pytest.raises(mocofast.TrainingError, match=r"features of .*\.jpg are not finite"):
        distil(images, tmp_path / "run", teacher=teacher)


class Textures(nn.Module):
    """It knows the generated classes, by the strength of an image's edges in four directions."""

    def forward(self, images):
        x = images.mean(1)
        shifts = (0, 2), (2, 0), (2, 2), (2, -2), (0, 5), (5, 0)
        return torch.stack([(x - x.roll(s, (1, 2))).square().mean((1, 2)) for s in shifts], 1)


@pytest.mark.usefixtures("whole_sample")
def test_the_run_reports_its_teacher_and_warns_of_a_weak_one_early(images, tmp_path, capfd):
    good = distil(images, tmp_path / "good", ONE_STEP, teacher=Textures())
    assert good["knn_teacher"] > good["knn_before"] + 20 and not rows(
        tmp_path / "good", "warnings.jsonl"
    )
    assert (
        f"teacher's kNN accuracy on 100 of the run's images: {good['knn_teacher']:.1f}%"
        in good["verdict"][1]
    )
    assert "no better" not in capfd.readouterr().err

    colours = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())
    for stop in 1, 2:
        distil(images, tmp_path / "weak", {"train.stop_at_step": stop}, teacher=colours)
        (warning,) = rows(tmp_path / "weak", "warnings.jsonl")
        assert "no better than the student's start" in warning["message"]
    output = capfd.readouterr().err
    assert output.index("no better") < output.index("The teacher ran on") < output.index("step 1/")


def test_with_a_monitor_the_teacher_is_scored_as_eval_scores_it(
    images, val_images, trained, tmp_path
):
    monitor = {"monitor.train": images, "monitor.val": val_images}
    teacher = {"model.teacher": trained, "model.teacher_size": 40}  # No image is resized.
    found = distil(images, tmp_path / "run", ONE_STEP | monitor | teacher)
    wanted = mocofast.evaluate(trained, images, val_images, image_size=40, workers=0)["top1"]
    assert (found["knn_by"], found["knn_teacher"]) == ("monitor", wanted)


@pytest.mark.usefixtures("whole_sample")
def test_a_group_column_changes_the_accuracies_and_not_the_training(images, tmp_path):
    files = files_of(images)
    lines = (f"{file},{file.split('/')[-2]},{number // 2}" for number, file in enumerate(files))
    (tmp_path / "list.csv").write_text("\n".join(["path,label,patient", *lines]))
    for out, column in ("plain", ""), ("groups", "patient"):
        distil(tmp_path / "list.csv", tmp_path / out, {"data.group_column": column})
    assert losses(tmp_path / "plain") == losses(tmp_path / "groups")
    assert rows(tmp_path / "groups", "teacher.jsonl")[0]["groups"] < 60


def test_images_without_classes_give_no_teachers_accuracy(images, tmp_path):
    (tmp_path / "flat").mkdir()
    for file in files_of(images)[:32]:
        shutil.copy(file, tmp_path / "flat")
    for preset in "distill", "distill-dense":
        assert distil(tmp_path / "flat", tmp_path / preset, {}, preset)["knn_teacher"] is None


class SquaredError(mocofast.Method):
    views = {"whole": mocofast.Crops(2)}  # noqa: RUF012
    teacher, dense = "live", True

    def losses(self, step):
        return {
            "image": (step.queries() - step.targets()).square().mean(),
            "patches": (step.patch_queries() - step.patch_targets()).square().mean(),
        }


def test_a_users_method_may_have_a_teacher(images, tmp_path):
    config = mocofast.Config().override(keys(images, tmp_path / "run"))
    mocofast.pretrain(config, method=SquaredError)
    assert rows(tmp_path / "run")[-1]["loss/patches"] > 0


def test_a_pretrained_students_learning_rate_follows_the_size_of_its_weights(
    images, trained, tmp_path, capfd
):
    content, scales = newest(trained), []
    for factor, named in (1, {}), (0.25, {}), (0.25, {"optim.lr": 0.001}):
        tensors = {n: t * factor if t.ndim == 4 else t for n, t in content["tensors"].items()}
        torch.save(content | {"tensors": tensors}, tmp_path / "init.pt")
        changes = {"model.init": tmp_path / "init.pt", "model.arch": "", "train.stop_at_step": 0}
        distil(images, out := tmp_path / str(len(scales)), changes | named)
        scales.append(newest(out)["config"]["optim"]["backbone_lr_scale"])
    assert scales[1] == pytest.approx(scales[0] / 4, rel=0.1) and scales[2] == pytest.approx(
        0.1 / 3
    )
    assert f"optim.backbone_lr_scale from 1.0 to {scales[1]}, to" in capfd.readouterr().err


@pytest.mark.parametrize(("count", "is_protected"), [(50, True), (1999, True), (2000, False)])
def test_few_images_hardly_move_a_pretrained_student(count, is_protected):
    config = mocofast.Config.preset("distill").override({"model.init": "weights"}).fitted(count)
    assert config.model.freeze_bn == (config.optim.backbone_lr_scale <= 0.1) == is_protected
    assert config.optim.name == "adamw" and not config.train.growth
