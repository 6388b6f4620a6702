"""Whole runs whose images are decoded once: kills, ranks, and a lack of memory."""

import os
import re
import signal
from collections import Counter

import pytest
from PIL import Image

import mocofast
from mocofast.cli import main
from mocofast.data.backends.backend import Backend
from mocofast.data.cache.shared import SharedImages
from mocofast.engine.training.monitor import KnnMonitor
from tests.forked import Forked
from tests.support import (
    assert_same_tensors,
    assert_same_training,
    flags,
    losses,
    newest,
    picture,
    stored_steps,
    three_comparable_steps,
    tiny,
)

TWO_EPOCHS = {"train.epochs": 2, "data.workers": 1, "train.checkpoint_every": 1}
# Code for another process. It notes each image that enters the cache.
NOTE_ADDITIONS = """
from mocofast.data.cache.shared import SharedImages
def add(self, sample, pixels, real=SharedImages.add):
    with open({file!r}, "a") as file:
        print(sample, file=file)
    return real(self, sample, pixels)
SharedImages.add = add
"""


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    """Three batches of images that are reduced by 2 or by 4, to 36 kB each."""
    folder = tmp_path_factory.mktemp("photos")
    for seed in range(48):
        scale = 2 if seed % 2 else 4
        Image.fromarray(picture(seed, 100 * scale, 120 * scale)).save(folder / f"{seed}.jpg")
    return folder


@pytest.fixture(scope="module")
def whole(photos, tmp_path_factory):
    run = tmp_path_factory.mktemp("whole") / "run"
    mocofast.pretrain(tiny(photos, run, TWO_EPOCHS))
    return run


def test_by_default_each_image_is_decoded_once_and_the_start_says_so(
    photos, tmp_path, monkeypatch, capsys
):
    def note_step(row):
        decoded_by_step.append(len(decoded))

    decoded, decoded_by_step, decode = [], [], Backend.decode
    monkeypatch.setattr(Backend, "decode", lambda *args: decoded.append(1) or decode(*args))
    mocofast.pretrain(tiny(photos, tmp_path, {"train.epochs": 3}), note_step)
    before_training = decoded_by_step[0] - 16  # A sample, for the estimate.
    assert [count - before_training for count in decoded_by_step] == [16, 32] + [48] * 7
    assert re.search(r"cache +each image is decoded once.* 1\.73 MB", capsys.readouterr().err)


@pytest.mark.parametrize("step", [1, 4], ids=["first epoch", "second epoch"])
def test_a_killed_run_ends_with_the_uninterrupted_runs_weights(photos, whole, tmp_path, step):
    words = ["pretrain", *flags(photos, tmp_path, TWO_EPOCHS)]
    hang = f"""
from mocofast.engine.training.loop import Loop
def finish(self, done, stopping, real=Loop._finish_step, step={step}):
    if done > step:
        __import__("time").sleep(100)
    return real(self, done, stopping)
Loop._finish_step = finish
"""
    job = Forked(words, hang)
    job.wait_for(lambda: step in stored_steps(tmp_path))
    os.killpg(job.pid, signal.SIGKILL)
    assert job.status() == -signal.SIGKILL and main(words) == 0
    assert_same_tensors(newest(tmp_path)["tensors"], newest(whole)["tensors"])
    assert losses(tmp_path) == losses(whole)


@pytest.mark.parametrize("cause", ["data.memory_gb", "a container's limit", "a refusal"])
def test_a_run_with_no_room_keeps_nothing_and_trains_the_same(
    photos, whole, tmp_path, monkeypatch, capsys, cause
):
    def refuse(*_):
        raise OSError("Cannot allocate memory")

    keys = TWO_EPOCHS | ({"data.memory_gb": 0.001} if cause == "data.memory_gb" else {})
    if cause == "a container's limit":  # The process has left only a little more than the spare.
        monkeypatch.setattr("mocofast.data.cache.room.memory_limit", lambda: 2 * 10**9)
        monkeypatch.setattr("mocofast.data.cache.room.free_memory", lambda: 501 * 10**6)
    if cause == "a refusal":
        monkeypatch.setattr(SharedImages, "create", refuse)
    monkeypatch.setattr(SharedImages, "add", None)
    mocofast.pretrain(tiny(photos, tmp_path, keys))
    why = "refused" if cause == "a refusal" else "about 1.73 MB, and there is room for 1 MB"
    assert re.search(f"cache +none.*{why}", capsys.readouterr().err)
    assert_same_tensors(newest(tmp_path)["tensors"], newest(whole)["tensors"])


def test_two_ranks_share_one_cache_and_continue_one_ranks_run(photos, tmp_path):
    keys = three_comparable_steps(photos, tmp_path / "calm") | {"data.backend": "auto"}
    keys |= {"optim.lr": 3e-4, "train.stop_at_step": 9}
    for name, stop in ("start", 0), ("one", 9), ("two", 1):
        mocofast.pretrain(tiny(photos, tmp_path / name, keys | {"train.stop_at_step": stop}))
    words = ["pretrain", *flags(photos, tmp_path / "two", keys)]
    ranks = Forked.ranks([words] * 2, NOTE_ADDITIONS.format(file=str(tmp_path / "added")))
    assert [rank.status() for rank in ranks] == [0, 0], ranks[0].output
    assert Counter((tmp_path / "added").read_text().split()) == {str(n): 1 for n in range(48)}
    assert_same_training(tmp_path / "two", tmp_path / "one", tmp_path / "start")


@pytest.mark.parametrize(
    ("keys", "kept"),
    [({}, 137), ({"data.memory_gb": 0.0017}, 0), ({"data.image_size": 16}, 0)],
    ids=["small images", "the training images take the room", "reduced as they are decoded"],
)
def test_the_monitor_decodes_small_images_once(
    images, val_images, tmp_path, monkeypatch, keys, kept
):
    def measure(*args, real=KnnMonitor.measure):
        decoded.clear()
        hits = real(*args)
        decoded_by_measurement.append(len(decoded))
        return hits

    decoded, decoded_by_measurement, decode = [], [], Backend.decode
    monkeypatch.setattr(Backend, "decode", lambda *args: decoded.append(1) or decode(*args))
    monkeypatch.setattr(KnnMonitor, "measure", measure)
    sets = {"monitor.train": images, "monitor.val": val_images, "train.stop_at_step": 1}
    mocofast.pretrain(tiny(images, tmp_path, sets | keys))
    assert decoded_by_measurement == [137, 137 - kept]
