"""A run says whether it helped."""

import shlex
import shutil

import numpy as np
import pytest
import torch

import mocofast
from mocofast.engine.evaluation.knn import leave_one_out
from mocofast.engine.metrics.gain import describe_gain, knn_row
from mocofast.engine.training.monitor import KnnMonitor, KnnSample, labelled_sample
from tests.support import assert_same_tensors, cli, flags, newest, rows, stored_steps, tiny

pytestmark = pytest.mark.usefixtures("whole_sample")


def marks(hits):
    return "".join(str(int(hit)) for hit in hits)


def test_the_figures_are_those_of_eval_knn_across_a_resume(images, tmp_path):
    def evaluated():
        return cli("eval", "knn", run, "--train", images, "--val", images, "--workers=0")["top1"]

    run, changes = tmp_path / "run", {"train.epochs": 1, "optim.lr": 0.02}
    cli("pretrain", *flags(images, run, changes | {"train.stop_at_step": 0}))
    before = evaluated()
    cli("pretrain", "--out", run, "--train.stop_at_step=2")
    result = cli("pretrain", "--out", run)
    assert (result["knn_before"], result["knn_after"]) == pytest.approx((before, evaluated()))
    assert result["knn_before"] != result["knn_after"]
    assert f"{before:.1f}% ± " in result["verdict"][0] and result["knn_margin"] > 0
    assert cli("pretrain", "--out", run) == result
    assert [row["step"] for row in rows(run, "knn.jsonl")] == [0, 2, 6]


def test_with_no_classes_it_trains_alike_and_names_a_command_that_works(images, tmp_path):
    paths = sorted(images.rglob("*.jpg"))[::3]
    (tmp_path / "no classes").mkdir()
    for number, path in enumerate(paths):
        shutil.copy(path, tmp_path / f"no classes/{number:02d}.jpg")
    # Some images have no label, and some a class of their own.
    labels = ["", "alone", *(path.parent.name for path in paths[2:])]
    lines = (f"{path},{label}\n" for path, label in zip(paths, labels, strict=True))
    (tmp_path / "some.csv").write_text("path,label\n" + "".join(lines))
    generator, changes = torch.get_rng_state(), {"train.epochs": 1}
    plain = cli("pretrain", *flags(tmp_path / "no classes", tmp_path / "it's", changes))
    some = mocofast.pretrain(tiny(tmp_path / "some.csv", tmp_path / "some", changes))
    assert torch.equal(torch.get_rng_state(), generator)
    assert_same_tensors(newest(tmp_path / "it's")["tensors"], newest(tmp_path / "some")["tensors"])
    assert f"on {len(paths) - 2} of" in some.verdict[0]

    assert plain["knn_before"] is plain["knn_after"] is None and "no classes" in plain["verdict"][0]
    program, *words = shlex.split(plain["verdict"][1])
    assert program == "mocofast" and "--before" in words
    assert cli(*words)["out"] == str(tmp_path / "it's/similar.png")
    mocofast.pretrain(tiny(images, tmp_path / "untrained", {"train.stop_at_step": 0}))
    starts = (mocofast.load_backbone(tmp_path / name) for name in ("it's/start.pt", "untrained"))
    assert_same_tensors(*(backbone.state_dict() for backbone in starts))


def test_a_dataset_that_comes_back_with_other_labels_is_not_compared(val_images, tmp_path):
    def train(name, labelled, stop):
        paths = enumerate(sorted(val_images.rglob("*.jpg")))
        lines = (f"{path},{path.parent.name if n < labelled else ''}\n" for n, path in paths)
        (tmp_path / name).write_text("path,label\n" + "".join(lines))
        changes = {"train.stop_at_step": stop}
        return mocofast.pretrain(tiny(tmp_path / name, tmp_path / "run", changes))

    assert train("first.csv", 37, stop=1).knn_before is not None
    resumed = train("second.csv", 25, stop=2)
    assert resumed.knn_before is resumed.knn_margin is None and resumed.knn_after is not None


def test_unusable_images_are_left_out_of_the_sample(images, tmp_path):
    data = shutil.copytree(images, tmp_path / "data")
    for path in sorted((data / "dots").iterdir())[:3]:
        path.write_bytes(b"")
    mocofast.pretrain(tiny(data, tmp_path / "run", {"train.stop_at_step": 0}))
    assert rows(tmp_path / "run", "knn.jsonl")[0]["images"] == 97


@pytest.mark.parametrize(
    ("labels", "images", "classes"),
    [
        (np.arange(1_281_167) // 1282, 2000, 100),
        (np.arange(10_000) % 10 - 1, 2000, 9),
        (np.array([0, 0, 1, 1, 2, -1], np.int8), 4, 2),
        (np.array([0, 0, 0, 1]), 0, 0),
        (np.arange(500), 0, 0),
        (np.full(500, -1), 0, 0),
    ],
)
def test_the_sample_is_bounded_and_no_image_is_alone_in_its_class(labels, images, classes):
    sample = labelled_sample(labels)
    found, sizes = np.unique(labels[sample], return_counts=True)
    assert (len(set(sample)), len(found)) == (images, classes)
    assert (found >= 0).all() and (sizes > 1).all()


@pytest.mark.parametrize("by", ["sample", "monitor"])
def test_the_best_measured_checkpoint_outlasts_the_rotation_and_a_resume(
    val_images, tmp_path, monkeypatch, by
):
    """Epochs are two steps long, and the sample is due every twelve."""
    changes = {"train.epochs": 19, "train.keep_checkpoints": 1, "train.checkpoint_every": 12}
    changes |= {"data.image_size": 17, "train.log_every": 50}
    counts = iter([9, 30, 20, 20, 20])
    monkeypatch.setattr(KnnSample, "measure", lambda *_: marks(np.arange(37) < next(counts)))
    if by == "monitor":
        accuracies = iter([10, 20, 50, 40, 30])
        monkeypatch.setattr(KnnMonitor, "measure", lambda *_: next(accuracies))
        changes |= {"monitor.train": val_images, "monitor.val": val_images, "monitor.every": 5}
    mocofast.pretrain(tiny(val_images, tmp_path, changes | {"train.stop_at_step": 24}))
    outcome = mocofast.pretrain(mocofast.Config().override({"out": tmp_path}))
    assert stored_steps(tmp_path) == ([12, 38] if by == "sample" else [12, 20, 38])
    assert "step-000000012.pt measured 81.1%" in outcome.verdict[1]


@pytest.mark.parametrize(("images", "classes", "signal"), [(50, 10, 0.5), (300, 2, 0.15)])
def test_the_margin_holds_where_nothing_has_changed(images, classes, signal):
    """Two encoders that are equally good, and whose errors are unrelated."""
    torch.manual_seed(0)
    labels = torch.arange(images) % classes
    centres = signal * torch.randn(classes, 32)[labels]

    def hits():
        return marks(leave_one_out(centres + torch.randn_like(centres), labels))

    trials = [knn_row(1, hits(), knn_row(0, hits(), None)) for _ in range(300)]
    false_alarms = np.mean([abs(row["change"]) > row["change_margin"] for row in trials])
    assert 0.005 < false_alarms < 0.08


@pytest.mark.parametrize(
    ("after", "words"),
    [
        ("1" * 80 + "0" * 20, "80.0% ± 11.1 after. It helped: +30.0"),
        ("1" * 20 + "0" * 80, "It made the features worse: -30.0"),
        ("1" * 52 + "0" * 48, "No clear change: +2.0"),
        ("1" * 50 + "-" * 50, "No clear change: +0.0"),
    ],
)
def test_the_verdict(after, words):
    start = knn_row(0, "1" * 50 + "0" * 50, None)
    assert words in describe_gain([start, knn_row(9, after, start)])
