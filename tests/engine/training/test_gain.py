"""A run says whether it helped."""

import json
import shlex
import shutil
import zlib

import numpy as np
import pytest
import torch

import mocofast
from mocofast.engine.evaluation.knn import leave_relatives_out
from mocofast.engine.evaluation.related import Relations
from mocofast.engine.hits import Hits
from mocofast.engine.metrics.gain import describe_gain, knn_row
from mocofast.engine.training.monitor import KnnMonitor, KnnSample, labelled_sample
from tests.support import assert_same_tensors, cli, flags, newest, rows, stored_steps, tiny

pytestmark = pytest.mark.usefixtures("whole_sample")


def hits_of(marks, families=None, checksum=0):
    """From a text of marks, or from booleans."""
    marks = marks if isinstance(marks, str) else "".join(str(int(hit)) for hit in marks)
    return Hits(marks, np.arange(len(marks)) if families is None else families, False, checksum)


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


def test_held_out_images_give_the_verdict_whatever_the_runs_own_say(
    images, val_images, tmp_path, monkeypatch
):
    own, held_out = iter([10, 90]), iter([90, 10])
    monkeypatch.setattr(KnnSample, "measure", lambda *_: hits_of(np.arange(100) < next(own)))
    monkeypatch.setattr(
        KnnMonitor,
        "measure",
        lambda self, *_: hits_of(np.arange(100) < next(held_out), checksum=self.checksum),
    )
    keys = {"monitor.train": images, "monitor.val": val_images, "train.stop_at_step": 1}
    result = cli("pretrain", *flags(images, run := tmp_path / "run", keys))
    assert (result["knn_before"], result["knn_after"], result["knn_by"]) == (90, 10, "monitor")
    summary = cli("report", run, "--out", tmp_path / "r.html")["runs"][str(run)]
    assert (summary["knn_before"], summary["knn_after"]) == (90, 10)
    for text in " ".join(result["verdict"]), (tmp_path / "r.html").read_text():
        assert "It made the features worse: -80.0" in text and "It helped" not in text


def test_the_monitors_verdict_is_that_of_eval_knn_until_its_sets_change(
    images, val_images, tmp_path
):
    def train(stop, *options):
        return cli("pretrain", "--out", run, f"--train.stop_at_step={stop}", *options)

    def evaluated():
        return cli("eval", "knn", run, "--train", images, "--val", val, "--workers=0")["top1"]

    run, val = tmp_path / "run", shutil.copytree(val_images, tmp_path / "val")
    keys = {"monitor.train": images, "monitor.val": val, "train.stop_at_step": 0, "optim.lr": 0.02}
    flat = next(path for path in images.iterdir() if path.is_dir())  # It has no classes.
    cli("pretrain", *flags(flat, run, keys | {"train.batch_size": 8, "moco.bn_group_size": 4}))
    before, result = evaluated(), train(3)
    assert (result["knn_before"], result["knn_after"]) == (before, evaluated())
    assert "on 37 held-out images" in result["verdict"][0] and result["knn_margin"] > 0

    moved = next((val / "dots").iterdir())
    moved.rename(val / "rows" / f"was-{moved.name}")
    result = train(3)
    assert result["knn_before"] is None and result["knn_after"] == evaluated()
    assert "no verdict" in result["verdict"][1]


@pytest.mark.parametrize("copies", [1, 2])
def test_a_stored_start_counts_only_if_no_relatives_voted_in_it(val_images, tmp_path, copies):
    """Such rows have no `groups`, and a checksum of the samples and their labels alone."""
    paths = sorted(val_images.rglob("*.jpg")) * copies
    (data := tmp_path / "list.txt").write_text("\n".join(map(str, paths)))
    config = tiny(data, run := tmp_path / "run", {"train.stop_at_step": 1})
    first = mocofast.pretrain(config)
    labels = np.unique([path.parent.name for path in paths], return_inverse=True)[1]
    checksum = zlib.crc32(np.stack([np.arange(len(paths)), labels]).tobytes())
    stored = [row | {"sample": checksum} for row in rows(run, "knn.jsonl")]
    stored[-1] |= {"top1": 99, "change": 50, "change_margin": 1}
    lines = (json.dumps({k: v for k, v in row.items() if k != "groups"}) + "\n" for row in stored)
    (run / "knn.jsonl").write_text("".join(lines))
    again = mocofast.pretrain(config)
    assert again.knn_after == first.knn_after
    assert again.knn_before == (first.knn_before if copies == 1 else None)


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
    monkeypatch.setattr(KnnSample, "measure", lambda *_: hits_of(np.arange(37) < next(counts)))
    if by == "monitor":
        accuracies = iter([10, 20, 50, 45, 40, 30])  # The fourth is for the stop at step 24.

        def measure(monitor, *_):
            return hits_of(np.arange(100) < next(accuracies), checksum=monitor.checksum)

        monkeypatch.setattr(KnnMonitor, "measure", measure)
        changes |= {"monitor.train": val_images, "monitor.val": val_images, "monitor.every": 5}
    mocofast.pretrain(tiny(val_images, tmp_path, changes | {"train.stop_at_step": 24}))
    outcome = mocofast.pretrain(mocofast.Config().override({"out": tmp_path}))
    assert stored_steps(tmp_path) == ([12, 38] if by == "sample" else [12, 20, 38])
    kept = "12.pt measured 81.1%" if by == "sample" else "20.pt measured 50.0%"
    assert kept in outcome.verdict[1]


@pytest.mark.parametrize(
    ("groups", "size", "classes", "signal"), [(50, 1, 10, 0.5), (300, 1, 2, 0.15), (40, 6, 2, 0)]
)
def test_the_margin_holds_where_nothing_has_changed(groups, size, classes, signal):
    """Two encoders that are equally good, and whose errors are unrelated between groups."""
    torch.manual_seed(0)
    labels, group = torch.arange(groups) % classes, np.arange(groups * size) // size
    centres, relations = (
        signal * torch.randn(classes, 32),
        Relations.of(np.arange(len(group)), group),
    )

    def hits():
        features = (centres[labels] + torch.randn(groups, 32))[group]
        return hits_of(leave_relatives_out(features, labels[group], relations), group)

    trials = [knn_row(1, hits(), [knn_row(0, hits())]) for _ in range(300)]
    false_alarms = np.mean([abs(row["change"]) > row["change_margin"] for row in trials])
    assert 0.005 < false_alarms < 0.08


def test_copies_of_each_image_leave_the_margins_as_they_are():
    before, after, copies = "1100101-10" * 3, "1110111100" * 3, np.arange(150) // 5
    once = knn_row(1, hits_of(after), [knn_row(0, hits_of(before))])
    start, end = (hits_of("".join(mark * 5 for mark in each), copies) for each in (before, after))
    repeated = knn_row(1, end, [knn_row(0, start)])
    for key in "top1", "margin", "change", "change_margin", "groups":
        assert repeated[key] == pytest.approx(once[key])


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
    start = knn_row(0, hits_of("1" * 50 + "0" * 50))
    assert words in describe_gain([start, knn_row(9, hits_of(after), [start])])
