"""The teacher's features are computed once, are never stale, and survive accidents."""

import io
import os
import re
import shutil
import signal
import tarfile
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

import mocofast
from mocofast.base.files import locked
from mocofast.base.own_code import trusting
from mocofast.cli import main
from mocofast.data.dataset import DatasetSource
from mocofast.engine.runtime.plan import Runtime
from mocofast.engine.teacher import teacher_pass
from mocofast.engine.teacher.target_file import TargetFile
from mocofast.engine.training.batch import BatchMaker
from mocofast.engine.training.settings import Request
from tests.engine.steps import ALONE
from tests.engine.teacher.teachers import (
    assert_features,
    distil,
    files_of,
    keys,
    plain_features,
    seeded,
    targets,
    words,
)
from tests.forked import Forked
from tests.support import assert_same_tensors, cli, losses, newest, rows, stored_steps
from tests.test_full_disk import CRAMPED

ONE_STEP = {"train.stop_at_step": 1}
# Four images a batch and one batch a round, so that 100 images take many rounds.
SHORT_ROUNDS = """
from mocofast.engine.teacher import teacher_pass
teacher_pass._MOST_IMAGES_AT_A_TIME, teacher_pass._BATCHES_A_ROUND["cpu"] = 4, 1
"""
AT_THE_EIGHTH_WRITE = """
import itertools, os, signal
from mocofast.engine.teacher.target_file import TargetFile
write, calls = TargetFile.write, itertools.count(1)
def accident(file, ids, records, write=write, calls=calls, os=os, signal=signal):
    if next(calls) == 8:
        write(file, ids[:2], records[:2])
        {}
    write(file, ids, records)
TargetFile.write = accident
"""


@pytest.fixture
def own_images(images, tmp_path, monkeypatch):
    """A copy that may be changed. Its files' times count at once."""
    monkeypatch.setattr("mocofast.data.index.index.COARSEST_CLOCK_NS", 0)
    return Path(shutil.copytree(images, tmp_path / "images"))


def computed(output):
    return int(re.findall(r"The teacher ran on (\d+) of", output)[-1])


def invert_keeping_size_and_time(file):
    before = os.stat(file)
    ImageOps.invert(Image.open(file)).save(file, "JPEG", quality=30)
    assert os.stat(file).st_size <= before.st_size
    os.truncate(file, before.st_size)  # Zeros after the end of a JPEG are ignored.
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_each_step_gets_the_features_of_its_own_images(images, tmp_path, monkeypatch):
    batches, make = [], BatchMaker.__call__
    monkeypatch.setattr(
        BatchMaker, "__call__", lambda *args: batches.append(make(*args)) or batches[-1]
    )
    monkeypatch.setattr(teacher_pass, "_IMAGES_AT_ONCE", 30)
    distil(images, tmp_path / "run")
    wanted = plain_features(seeded(), files_of(images))
    assert_features(targets(tmp_path / "run"), wanted)
    for batch in batches[-6:]:
        assert_features(batch.targets.numpy(), wanted[batch.ids])


def test_another_student_and_a_moved_dataset_reuse_them(own_images, tmp_path, capfd, monkeypatch):
    distil(own_images, tmp_path / "first", ONE_STEP)
    assert computed(capfd.readouterr().err) == 100
    monkeypatch.setattr(teacher_pass.TeacherPass, "network", None)  # Any use of it would fail.
    other = {"model.arch": "resnet18", "data.image_size": 24, "train.seed": 3}
    with monkeypatch.context() as patch:
        patch.setattr(teacher_pass.TeacherPass, "loader", None)
        distil(own_images, tmp_path / "second", ONE_STEP | other)
    assert (tmp_path / "second/targets.npy").samefile(tmp_path / "first/targets.npy")
    distil(shutil.copytree(own_images, tmp_path / "moved"), tmp_path / "third", ONE_STEP)
    assert computed(capfd.readouterr().err) == 0
    assert np.array_equal(targets(tmp_path / "third"), targets(tmp_path / "first"))


@pytest.mark.parametrize("change", ["weights", "code", "resolution", "normalisation"])
def test_a_changed_teacher_gets_its_own(images, tmp_path, change):
    distil(images, tmp_path / "first", ONE_STEP, teacher=seeded())
    before = targets(tmp_path / "first")
    teacher = {"weights": seeded(1), "code": seeded(activation=torch.sin)}.get(change, seeded())
    changes, oracle = {
        "resolution": ({"model.teacher_size": 24}, {"size": 24}),
        "normalisation": ({"augment.mean": (0.1,)}, {"mean": (0.1,) * 3}),
    }.get(change, ({}, {}))
    distil(images, tmp_path / "second", ONE_STEP | changes, teacher=teacher)
    wanted = plain_features(teacher, files_of(images), **oracle)
    assert_features(targets(tmp_path / "second"), wanted)
    assert np.array_equal(targets(tmp_path / "first"), before)


def test_a_teachers_file_that_was_overwritten_is_read_again(images, trained, tmp_path):
    content, file = newest(trained), tmp_path / "teacher.pt"
    for name in ("first", "second"):
        content["tensors"]["query.backbone.conv1.weight"].neg_()
        torch.save(content, file)
        distil(images, tmp_path / name, ONE_STEP | {"model.teacher": file})
        wanted = plain_features(mocofast.load_backbone(file), files_of(images))
        assert_features(targets(tmp_path / name), wanted)


def test_a_changed_image_is_computed_again_and_older_runs_keep_theirs(own_images, tmp_path, capfd):
    distil(own_images, tmp_path / "first", ONE_STEP)
    before, files = targets(tmp_path / "first"), files_of(own_images)
    invert_keeping_size_and_time(files[41])
    distil(own_images, tmp_path / "second", ONE_STEP)
    assert computed(capfd.readouterr().err) == 1
    assert_features(targets(tmp_path / "second"), plain_features(seeded(), files))
    assert np.array_equal(targets(tmp_path / "first"), before)
    distil(own_images, tmp_path / "first", {"train.stop_at_step": 2})  # A resume notices it too.
    assert np.array_equal(targets(tmp_path / "first"), targets(tmp_path / "second"))


def test_a_rewritten_shard_is_computed_again(own_images, tmp_path):
    files = files_of(own_images)
    for name in ("first", "second"):
        invert_keeping_size_and_time(files[41])
        with tarfile.open(tmp_path / "shard.tar", "w") as shard:
            for file in files:
                shard.add(file, os.path.relpath(file, own_images))
        distil(tmp_path / "shard.tar", tmp_path / name, ONE_STEP)
        assert_features(targets(tmp_path / name), plain_features(seeded(), files))


def test_a_dataset_from_python_is_checked_by_its_pixels(images, tmp_path, capfd):
    files = files_of(images)
    dataset = [Path(file).read_bytes() for file in files]
    distil("", tmp_path / "first", ONE_STEP, dataset=dataset)
    dataset[41], files[41] = dataset[3], files[3]  # Its fingerprint does not sample this one.
    distil("", tmp_path / "second", ONE_STEP, dataset=dataset)
    assert computed(capfd.readouterr().err) == 1
    assert_features(targets(tmp_path / "second"), plain_features(seeded(), files))


@pytest.mark.parametrize("damage", ["a bit", "the end"])
def test_a_damaged_cache_is_repaired(images, tmp_path, capfd, damage):
    distil(images, tmp_path / "first", ONE_STEP)
    before, (file,) = targets(tmp_path / "first"), tmp_path.glob("cache/*.npy")
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content if damage == "a bit" else content[:-100])
    distil(images, tmp_path / "second", ONE_STEP)
    assert computed(capfd.readouterr().err) == (1 if damage == "a bit" else 100)
    assert np.array_equal(targets(tmp_path / "second"), before)


def test_a_stand_in_never_learns_the_target_of_an_unusable_image(own_images, tmp_path, monkeypatch):
    files, batches, make = files_of(own_images), [], BatchMaker.__call__
    monkeypatch.setattr(
        BatchMaker, "__call__", lambda *args: batches.append(make(*args)) or batches[-1]
    )
    too_large = {"data.max_pixels": 40 * 56, "train.epochs": 2}
    Image.open(files[41]).resize((112, 80)).save(files[41])
    distil(own_images, tmp_path / "first", too_large)
    assert [row["path"] for row in rows(tmp_path / "first", "unusable.jsonl")] == [files[41]]
    assert np.flatnonzero(~targets(tmp_path / "first").any(1)).tolist() == [41]
    distil(own_images, tmp_path / "second", ONE_STEP)  # It is usable in this run.
    assert targets(tmp_path / "second").any(1).all()
    batches.clear()
    distil(own_images, tmp_path / "third", too_large)  # The cache now has its features.
    met = torch.cat([batch.targets[batch.ids == 41] for batch in batches[-12:]])
    assert len(met) and not met.any()


def run_to_the_end(commands, prelude=SHORT_ROUNDS):
    jobs = Forked.ranks(commands, prelude)
    assert [job.status() for job in jobs] == [0] * len(jobs), jobs[0].output
    return jobs[0].output


@pytest.mark.parametrize(
    ("accident", "status", "kept"),
    [
        ("os.kill(os.getpid(), signal.SIGKILL)", -signal.SIGKILL, 15 + 3 * 4 + 2),
        ("os.kill(os.getpid(), signal.SIGTERM)", os.EX_TEMPFAIL, 15 + 4 * 4),
        ("raise OSError(28, 'No space left on device', str(file.path))", 1, 15 + 3 * 4 + 2),
    ],
    ids=["kill", "stop", "full disk"],
)
def test_an_accident_in_the_pass_loses_nothing(images, tmp_path, accident, status, kept):
    """The kNN sample's 15 images take the first four writes."""
    whole, parts = (words(images, tmp_path / name / "run") for name in ("whole", "parts"))
    job = Forked(parts, SHORT_ROUNDS + AT_THE_EIGHTH_WRITE.format(accident))
    assert job.status() == status and "Traceback" not in job.output
    assert ("Make room, or name another folder" in job.output) == (status == 1)
    assert computed(run_to_the_end([parts])) == 100 - kept
    run_to_the_end([whole])
    assert_same_tensors(
        *(newest(tmp_path / name / "run")["tensors"] for name in ("whole", "parts"))
    )


def test_a_disk_without_room_is_noticed_before_the_teacher_runs(images, tmp_path):
    wide = "from tests.engine.teacher import teachers; teachers.WIDTH = 2000\n"
    job = Forked(words(images, tmp_path / "run"), wide + CRAMPED.format(500_000))
    assert job.status() == 1 and "Traceback" not in job.output and "pass" not in job.output
    assert re.search(r"features to \S+/cache/\w+\.npy: File too large", job.output)
    assert [file.suffix for file in (tmp_path / "cache").iterdir()] == [".lock"]


@pytest.mark.parametrize("preset", ["distill", "distill-dense"])
def test_a_run_that_is_killed_as_it_trains_ends_with_the_same_weights(images, tmp_path, preset):
    changes = {"train.checkpoint_every": 1, "train.epochs": 3}
    whole, parts = (words(images, tmp_path / out, changes, preset) for out in ("whole", "parts"))
    job = Forked(parts)
    job.wait_for(lambda: stored_steps(tmp_path / "parts"))
    os.killpg(job.pid, signal.SIGKILL)
    assert job.status() == -signal.SIGKILL
    shutil.rmtree(tmp_path / "cache")
    first, second = cli(*parts), cli(*whole)
    assert first["knn_teacher"] == second["knn_teacher"] is not None
    assert_same_tensors(*(newest(tmp_path / out)["tensors"] for out in ("whole", "parts")))


@pytest.mark.parametrize("preset", ["distill", "distill-dense"])
def test_two_ranks_share_the_pass_and_agree_with_one(images, val_images, tmp_path, preset):
    changes = {"train.stop_at_step": 3, "monitor.train": images, "monitor.val": val_images}
    counting = SHORT_ROUNDS + (
        "def start(*args, start=teacher_pass.TeacherPass._start):\n"
        "    print('a batch', flush=True); return start(*args)\n"
        "teacher_pass.TeacherPass._start = start"
    )
    one, two = (tmp_path / name / "run" for name in ("one", "two"))
    batches = run_to_the_end([words(images, one, changes, preset)], counting).count("a batch")
    of_rank_0 = run_to_the_end([words(images, two, changes, preset)] * 2, counting).count("a batch")
    assert batches / 2 <= of_rank_0 <= batches / 2 + 3
    assert rows(one, "teacher.jsonl") == rows(two, "teacher.jsonl") != []
    assert losses(two)[1:] == pytest.approx(losses(one)[1:], abs=1e-3)
    assert preset != "distill" or np.array_equal(targets(one), targets(two))


def test_a_second_job_waits_for_the_first_and_can_be_stopped(images, tmp_path):
    distil(images, tmp_path / "first", ONE_STEP)
    with locked(next(tmp_path.glob("cache/*.lock")), if_busy="busy"):
        stopped, waiting = (Forked(words(images, tmp_path / name, ONE_STEP)) for name in "ab")
        for job in stopped, waiting:
            job.wait_for(lambda job=job: "Waiting for another job" in job.output)
        os.kill(stopped.pid, signal.SIGTERM)
        assert stopped.status() == os.EX_TEMPFAIL
    assert waiting.status() == 0 and computed(waiting.output) == 0


@pytest.mark.slow
def test_a_stored_run_opens_exports_and_continues_without_its_teacher(images, trained, tmp_path):
    teacher = shutil.copytree(trained, tmp_path / "teacher")
    for out, preset in ("whole", "distill"), ("parts", "distill"), ("dense", "distill-dense"):
        stop = {} if out == "whole" else {"train.stop_at_step": 2}
        distil(
            images,
            tmp_path / out,
            {"model.teacher": teacher, "model.arch": "resnet18"} | stop,
            preset,
        )
    for folder in teacher, tmp_path / "cache":
        shutil.rmtree(folder)
    for run in tmp_path / "parts", tmp_path / "dense":
        cli("export", run, "--format=torchvision", "--out", run / "w.pth")
        weights = torch.load(run / "w.pth")["conv1.weight"]
        assert torch.equal(weights, mocofast.load_backbone(run).conv1.weight)
        assert mocofast.evaluate(run, images, images, features="head", workers=0)["images"] == 100
    assert cli("pretrain", "--out", tmp_path / "parts")["knn_teacher"] is not None
    assert_same_tensors(*(newest(tmp_path / out)["tensors"] for out in ("whole", "parts")))
    assert main(["pretrain", "--out", str(tmp_path / "dense")]) == 2


@pytest.mark.parametrize("preset", ["distill", "distill-dense"])
def test_a_resume_refuses_another_teacher(images, tmp_path, preset):
    distil(images, tmp_path / "run", ONE_STEP, preset, teacher=seeded())
    for other in seeded(1), seeded(activation=torch.sin):
        with pytest.raises(mocofast.UsageError, match="has another teacher"):
            distil(images, tmp_path / "run", {}, preset, teacher=other)
    with pytest.raises(mocofast.UsageError, match=r"model\.teacher_size: was 48, now 24"):
        distil(images, tmp_path / "run", {"model.teacher_size": 24}, preset, teacher=seeded())
    assert distil(images, tmp_path / "run", {}, preset, teacher=seeded())["step"] == 6


def test_the_pass_takes_no_memory_for_the_features_of_other_images(tmp_path):
    Image.new("RGB", (8, 8)).save(picture := io.BytesIO(), "PNG")
    width, wide = 1024, torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(3 * 8 * 8, 1024))
    with trusting(None, lambda: wide) as name:
        changes = {"model.teacher": name, "model.teacher_size": 8}
        config = mocofast.Config().override(keys("", tmp_path / "run", changes))
        config, peaks = Request(config, ALONE).draft, []
        for count in 300, 900:
            source = DatasetSource([picture.getvalue()] * count, config.data)
            file = TargetFile.create(tmp_path / "t.npy", count, np.zeros(width, np.float32))
            work = teacher_pass.TeacherPass(source, config, Runtime(ALONE), lambda: False)
            work.batch_size = 16
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(teacher_pass, "_RECORDS_AT_ONCE", 64)
                tracemalloc.start()
                work.fill(file, np.arange(count))
                peaks.append(tracemalloc.get_traced_memory()[1])
                tracemalloc.stop()
            assert work.computed == count
    assert peaks[1] - peaks[0] < 0.1 * 600 * 4 * width
