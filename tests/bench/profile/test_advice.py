"""Each fault is planted in a modelled machine. The advice is then followed, word for word."""

import json
import os
import shlex
from functools import partial

import numpy as np
import pytest
from PIL import Image

from mocofast.bench.profile import page_cache
from mocofast.bench.profile.trials import measured_gain
from mocofast.cli import main
from mocofast.data.index.cache import open_index
from mocofast.data.sampling.sampler import Plan
from tests.forked import Forked
from tests.support import cli

JOB = "--train.batch_size=4", "--data.image_size=16", "--rounds=1", "--step_ms=1000"


def write(folder, side=32, suffix="jpg", count=12):
    folder.mkdir()
    for number in range(count):
        coarse = np.random.default_rng(number).integers(0, 256, (8, 8, 3), dtype=np.uint8)
        Image.fromarray(coarse).resize((side, side)).save(folder / f"{number}.{suffix}")
    return folder


def profile(path, *words):
    found = cli("profile", f"--data.path={path}", *JOB, "--data.workers=1", *words)
    found["ms"] = next(s["ms"] for s in found["stages"] if s["stage"] == "together")
    return found


def followed(remedy, path, out):
    command, _, words = remedy["flags"].replace("OUT", str(out)).partition(", then ")
    if not command.startswith("mocofast"):
        return profile(path, *shlex.split(command))
    cli(*shlex.split(command)[1:], "--workers=0")
    return profile(out, *shlex.split(words))


FAULTS = {
    "storage latency": ({"an_open": 2}, {}, "--data.order shards"),
    "storage bandwidth": ({"a_byte": 0.002}, {"side": 200}, "--max_side 37"),
    "large images": ({"a_pixel": 2e-4}, {"side": 800}, "--max_side 37"),
    "PNG files": ({"a_png": 2}, {"suffix": "png"}, "--jpeg"),
    "too few workers": ({"a_decode": 2, "cores": 4}, {}, "--data.workers 4"),
}


@pytest.mark.parametrize("cause", FAULTS)
def test_a_planted_fault_is_named_and_its_remedy_helps(machine, tmp_path, cause):
    costs, files, flag = FAULTS[cause]
    vars(machine).update(costs)
    found = profile(path := write(tmp_path / "my images", **files))
    assert found["cause"] == cause and flag in found["advice"]
    remedy = next(each for each in found["remedies"] if flag in each["flags"])
    gain = found["ms"] / followed(remedy, path, tmp_path / "packed")["ms"]
    assert gain > 1.5 and (remedy["gain"] is None or gain == pytest.approx(remedy["gain"], rel=0.3))


def test_a_few_large_files_among_many_small_ones_are_named(machine, tmp_path):
    machine.a_pixel, path = 2e-4, write(tmp_path / "images", side=16, count=160)
    assert cli("data", "scan", path, "--workers=0")["outliers"] == []
    # In the listing these three lie together, so that 32 evenly spaced files miss them.
    noise = np.random.default_rng(0).integers(0, 256, (402, 400, 3), dtype=np.uint8)
    large = [str(path / f"0{letter}.png") for letter in "cba"]
    for number, file in enumerate(large):
        Image.fromarray(noise[number:]).save(file)
    found = profile(path, "--train.batch_size=160")
    assert found["cause"] == "large images" and "3 of 163 sampled files hold" in found["advice"]
    assert large[0] in found["advice"] and "--max_side 37 --jpeg" in found["advice"]
    scanned = cli("data", "scan", path, "--workers=0")
    assert [row["path"] for row in scanned["outliers"]] == large
    assert scanned["outliers"][0]["size"] == "400 x 402"
    assert "3 of 163 images hold 92%" in scanned["notes"][-1]


def test_only_the_first_epoch_of_images_that_fit_in_memory_waits_for_decoding(machine, tmp_path):
    machine.a_decode, path = 2, write(tmp_path / "images")
    cached, uncached = (profile(path, "--train.epochs=10", f"--data.memory_gb={n}") for n in (1, 0))
    assert "first epoch alone" in cached["verdict"] and "first epoch" not in uncached["verdict"]
    # An epoch has 3 steps of 1 second, and decoding a step's 4 images takes 8 more.
    hours = [found["projected_hours"] for found in (cached, uncached)]
    assert hours == pytest.approx([(3 * 9 + 27 * 1) / 3600, 30 * 9 / 3600])


def test_a_loader_that_keeps_up_gets_no_advice(machine, tmp_path):
    machine.a_png, machine.cores = 0.01, 4
    found = profile(write(tmp_path / "images", side=200, suffix="png"))
    assert (found["bottleneck"], found["remedies"]) == ("step", [])
    assert found["advice"] == "The loader keeps up."


@pytest.mark.parametrize("form", ["folder", "shards", "memory"])
def test_a_sample_is_timed_at_the_batch_that_was_asked_for(machine, tmp_path, capsys, form):
    """A batch of 16 of these images would keep up with the step, and one of 256 does not."""
    path, words = write(tmp_path / "images", count=20), []
    if form == "shards":
        cli("data", "pack", path, f"--out={tmp_path}/packed", "--workers=0")
        path, words = tmp_path / "packed", ["--data.order=shards"]
    words += [f"--data.backend={'memory' if form == 'memory' else 'cpu'}"]
    machine.a_decode = 0.01
    job = "profile", "--preset=v2", f"--data.path={path}", *JOB[1:], "--data.workers=1", *words
    found = cli(*job)
    ms = {stage["stage"]: stage["ms"] for stage in found["stages"]}
    assert found["batch_size"] == 256 and "--train.batch_size 16" in " ".join(found["notes"])
    if form != "memory":
        assert ms["decoding"] == pytest.approx(2560) and found["bottleneck"] == "decoding"
    assert main([*job, "--train.batch_size=48"]) == 0
    assert "a batch of 48 images" in (text := capsys.readouterr().out) and "keeps up" in text


def test_what_is_set_or_would_not_help_is_not_advised(machine, tmp_path):
    cli("data", "pack", write(tmp_path / "images"), f"--out={tmp_path}/packed", "--workers=0")
    machine.a_byte, machine.cores = 0.01, 4
    found = profile(tmp_path / "packed", "--data.order=shards")
    assert found["cause"] == "storage bandwidth"
    assert not any(word in found["advice"] for word in ("pack ", "shards", "workers"))
    machine.a_byte, machine.a_decode = 0, 2
    found = profile(tmp_path / "packed", "--data.workers=4")
    assert (found["cause"], found["remedies"]) == ("decoding", [])


@pytest.mark.parametrize(
    ("times", "gain"),
    [((2, 6, 3), 2), ((9, 1), None), ((1, 9, 9), None), ((1, 1.1), None)],
    ids=["real", "the first trial warmed a cache", "the machine slowed down", "small"],
)
def test_the_order_of_the_trials_is_no_gain(times, gain):
    trial = partial(lambda remaining, batches: next(remaining), iter(times))
    assert measured_gain(trial, trial, 1.0) == gain


@pytest.mark.parametrize(("bytes_an_image", "state"), [(1e3, "warm"), (1e15, "cold")])
def test_the_page_cache_is_as_in_a_long_run(tmp_path, monkeypatch, bytes_an_image, state):
    index, advised, read = open_index(write(tmp_path / "images")), [], []
    monkeypatch.setattr(os, "posix_fadvise", lambda file, *how: advised.append(how))
    monkeypatch.setattr(index, "read", lambda sample: read.append(sample) or b"")
    cache = page_cache.PageCache(index, bytes_an_image)
    for _ in range(2):
        cache.prepare([Plan(np.array([3, 5]), (), None, None)])
    evictions = [(0, 0, os.POSIX_FADV_DONTNEED)] * 4
    assert cache.state == state
    assert (sorted(read), advised) == (([3, 5], []) if state == "warm" else ([], evictions))


def test_one_slow_rank_of_two_is_named(tmp_path):
    """The second rank's clock jumps at each image that it decodes."""
    prelude = (
        "import os, time; from mocofast.bench import timing\n"
        "from mocofast.bench.profile import remedies; from mocofast.data.backends import backend\n"
        "remedies.available_cores, delays, jump = (lambda: 0), [], 1e4 * int(os.environ['RANK'])\n"
        "timing.clock = lambda d=delays, t=time: t.perf_counter() + sum(d)\n"
        "backend.read_picture = lambda *a, f=backend.read_picture, d=delays, j=jump: "
        "d.append(j) or f(*a)"
    )
    job = f"--data.path={write(tmp_path / 'images')}", *JOB[:3], "--step_ms=1", "--data.workers=0"
    ranks = Forked.ranks([["profile", *job, "--data.backend=cpu", "--json"]] * 2, prelude)
    assert [rank.status() for rank in ranks] == [0, 0]
    found = json.loads(ranks[0].output[ranks[0].output.index("{") :])
    assert (found["slowest_rank"], found["bottleneck"]) == (1, "decoding")
    assert "for its loader." in found["slowest_rank_finding"]


@pytest.mark.parametrize("value", ["0", "-1", ".nan"])
def test_a_step_must_take_time(images, capsys, value):
    assert main(["profile", f"--data.path={images}", f"--step_ms={value}"]) == 2
    assert "step_ms" in capsys.readouterr().err
