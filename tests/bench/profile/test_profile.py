import json
import sys
import time
from types import SimpleNamespace

import pytest
import torch
from PIL import Image

from mocofast.bench.profile import profiler
from mocofast.cli import main
from mocofast.data.backends import backend
from mocofast.data.index.index import Index
from mocofast.engine.training.step import TrainStep
from tests.support import cli, flags

SMALL = {"train.batch_size": 4, "moco.bn_group_size": 2}


@pytest.mark.parametrize(
    ("owner", "name", "stage"),
    [
        (Index, "read", "reading"),
        (backend, "read_picture", "decoding"),
        (TrainStep, "__call__", "step"),
    ],
    ids=["reading", "decoding", "step"],
)
def test_the_slowed_stage_is_named(images, monkeypatch, owner, name, stage):
    """The clock is moved on instead of sleeping, so that the machine's load cannot matter."""
    original, now, delays = getattr(owner, name), time.perf_counter, []

    def slowed(*args):
        delays.append(100)
        return original(*args)

    monkeypatch.setattr(owner, name, slowed)
    monkeypatch.setattr("mocofast.bench.timing.clock", lambda: now() + sum(delays))
    monkeypatch.setattr(profiler, "_other_loaders", lambda *args: [])
    monkeypatch.setattr(profiler.Search, "run", lambda search: ("", []))
    found = cli("profile", *flags(images, "", SMALL), "--rounds=1", "--data.memory_gb=0")
    assert found["bottleneck"] == stage
    seconds = 100 if stage == "step" else 400
    assert found["projected_hours"] == pytest.approx(seconds * 25 * 200 / 3600, rel=0.05)


def test_the_users_transform_is_timed_as_a_stage_of_its_own(images, monkeypatch):
    now, delays = time.perf_counter, []
    mine = SimpleNamespace(slow=lambda view: delays.append(100) or view)
    monkeypatch.setitem(sys.modules, "mine", mine)
    monkeypatch.setattr("mocofast.bench.timing.clock", lambda: now() + sum(delays))
    monkeypatch.setattr("mocofast.bench.profile.remedies.measured_gain", lambda *_: None)
    keys = SMALL | {"augment.transform": "import:mine:slow", "data.backend": "cpu"}
    found = cli("profile", *flags(images, "", keys), "--rounds=1", "--step_ms=1")
    hundreds = {stage["stage"]: round(stage["ms"] / 1e5) for stage in found["stages"]}
    assert [hundreds[name] for name in ("decoding", "augmentation", "transform")] == [0, 0, 8]
    assert found["bottleneck"] == "transform" and "augment.transform cheaper" in found["advice"]


def test_a_backend_that_is_named_is_the_only_one_timed(images):
    found = cli("profile", *flags(images, "", SMALL), "--rounds=1", "--data.backend=cpu")
    assert {stage["backend"] for stage in found["stages"]} == {"cpu"}


def test_the_model_runs_the_presets_batch_on_fewer_images_and_nothing_is_transferred(
    val_images, monkeypatch
):
    steps, run = set(), TrainStep.__call__

    def recording(step, batch):
        steps.add((len(batch.queries), len(step.tensors()["queue"])))
        return run(step, batch)

    monkeypatch.setattr(TrainStep, "__call__", recording)
    monkeypatch.setattr(profiler.Search, "run", lambda search: ("", []))
    job = "--preset=cifar10-cpu", "--data.image_size=16", "--data.workers=0", "--data.backend=cpu"
    found = cli("profile", f"--data.path={val_images}", *job, "--rounds=1")
    assert found["batch_size"] == 256 and steps == {(256, 4096)}
    (transfer,) = (stage for stage in found["stages"] if stage["stage"] == "transfer")
    assert torch.cuda.is_available() or (transfer["ms"], transfer["images_per_s"]) == (0, None)


def test_the_table_chart_and_trace(images, tmp_path, capsys):
    outputs = f"--chart={tmp_path}/c.png", f"--trace={tmp_path}/t.json"
    assert main(["profile", *flags(images, "", SMALL), "--rounds=1", *outputs]) == 0
    text = capsys.readouterr().out
    stages = "reading", "decoding", "augmentation", "transfer", "shuffle", "together"
    assert all(word in text for word in (*stages, "Projected")) and "transform " not in text
    assert Image.open(tmp_path / "c.png").format == "PNG"
    ranges = {
        event.get("name") for event in json.loads((tmp_path / "t.json").read_text())["traceEvents"]
    }
    assert {"mocofast.step", "mocofast.next_batch", "mocofast.shuffle"} <= ranges
