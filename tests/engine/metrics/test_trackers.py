"""The real libraries: wandb offline, and mlflow on its default store."""

import json
import os
import signal
import sqlite3
import struct
import sys
from contextlib import closing, suppress

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import mocofast
from mocofast.engine.metrics import gauges
from mocofast.engine.metrics.trackers import follower
from tests.forked import Forked
from tests.support import finish, flags, losses, newest, rows, start, tiny

READ_MLFLOW = """
import json, mlflow
client = mlflow.MlflowClient()
(run,) = client.search_runs([client.get_experiment_by_name("mocofast").experiment_id])
history = client.get_metric_history(run.info.run_id, "loss")
print(json.dumps([run.data.params["model.arch"], sorted((m.step, m.value) for m in history)]))
"""


def wandb_losses(run):
    """Its file is a LevelDB log of protobuf records, after a header of 7 bytes."""
    record_type = pytest.importorskip("wandb.proto.wandb_internal_pb2").Record
    (file,) = run.glob("wandb/offline-run-*/*.wandb")
    data, at, payload, found = file.read_bytes(), 7, b"", []
    while at + 7 <= len(data):
        if (left_in_block := -at % 32768) and left_in_block < 7:
            at += left_in_block
            continue
        _, length, kind = struct.unpack_from("<IHB", data, at)
        payload, at = payload + data[at + 7 : at + 7 + length], at + 7 + length
        if kind in (1, 4):  # A whole record, or the last part of one.
            items = record_type.FromString(payload).history.item
            row = {item.key or item.nested_key[0]: json.loads(item.value_json) for item in items}
            found += [[row["_step"], row["loss"]]] if "loss" in row else []
            payload = b""
    return file.stem, found


def mlflow_has_step(store, step):
    query = "SELECT 1 FROM metrics WHERE key = 'loss' AND step = ?"
    with (
        suppress(sqlite3.OperationalError),  # The file and its tables come later.
        closing(sqlite3.connect(f"{store.as_uri()}?mode=ro", uri=True)) as database,
    ):
        return database.execute(query, [step]).fetchone()


@pytest.mark.slow
def test_each_tracker_holds_each_step_once_after_a_kill_and_a_resume(images, tmp_path, monkeypatch):
    pytest.importorskip("mlflow")
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    monkeypatch.chdir(tmp_path)
    run, store = tmp_path / "run", tmp_path / "mlflow.db"
    local = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "DO_NOT_TRACK": "true"}
    local |= {"MLFLOW_DISABLE_TELEMETRY": "true", "HOME": str(tmp_path)}
    changes = {"log.to": "[tensorboard,wandb,mlflow]", "train.checkpoint_every": 2}
    patient = (
        "from mocofast.engine.metrics.trackers import follower; follower._SECONDS_TO_FINISH = 99"
    )
    # It hangs in step 6, so the trackers know a step that the last checkpoint does not.
    hang = (
        "import time; from mocofast.engine.methods.batch import BatchMaker as B\n"
        "B.__call__ = lambda s, v, n, call=B.__call__: time.sleep(999) if n == 5 else call(s, v, n)"
    )
    first = Forked(["pretrain", *flags(images, run, changes)], hang, **local)
    first.wait_for(lambda: mlflow_has_step(store, 5))
    first.wait_for(lambda: list(run.glob("wandb/offline-run-*/*.wandb")))
    os.killpg(first.pid, signal.SIGKILL)
    first.status()
    run_id = (run / "wandb-run-id").read_text()
    assert newest(run)["step"] < 5

    second = Forked(["pretrain", f"--out={run}", "--train.stop_at_step=8"], patient, **local)
    assert second.status() == 0 and "Logging to" not in second.output, second.output
    wanted = [[row["step"], row["loss"]] for row in rows(run)]
    assert len(wanted) == 8 and wandb_losses(run) == (f"run-{run_id}", wanted)
    in_mlflow = finish(start(sys.executable, "-c", READ_MLFLOW, **local))[0]
    assert json.loads(in_mlflow.splitlines()[-1]) == ["resnet18", wanted]
    curve = EventAccumulator(str(run / "tensorboard")).Reload().Scalars("loss")
    assert [event.value for event in curve] == pytest.approx(losses(run))


@pytest.mark.parametrize("code", ["raise OSError('no route')", "import time; time.sleep(999)"])
def test_a_tracker_that_fails_or_stalls_stops_nothing(images, tmp_path, monkeypatch, capsys, code):
    (tmp_path / "wandb.py").write_text(code)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))
    monkeypatch.setattr(follower, "_SECONDS_TO_FINISH", 1)
    changes = {"log.to": ["wandb"], "train.stop_at_step": 2}
    assert mocofast.pretrain(tiny(images, tmp_path / "run", changes)).step == 2
    assert capsys.readouterr().err.count("Logging to wandb") == 1


def test_a_missing_or_unknown_tracker_is_named(images, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(mocofast.UsageError, match=r"mocofast\[wandb\]"):
        mocofast.pretrain(tiny(images, tmp_path, {"log.to": ["wandb"]}))
    with pytest.raises(mocofast.UsageError, match="tensorboard, wandb, mlflow"):
        tiny(changes={"log.to": ["comet"]})


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_on_metrics_gets_each_row_with_the_gradients_norm(
    narrow, images, tmp_path, monkeypatch, precision
):
    monkeypatch.setattr("mocofast.engine.optim.loss_scale._INITIAL", 8.0)
    changes = {"train.stop_at_step": 1, "optim.weight_decay": 0, "train.precision": precision}
    seen = []
    mocofast.pretrain(tiny(images, tmp_path, changes), on_metrics=seen.append)
    assert seen == rows(tmp_path)
    tensors = newest(tmp_path)["tensors"]  # After one step, the velocity is the gradient.
    gradient = torch.cat([t.flatten() for n, t in tensors.items() if n.startswith("velocity.")])
    assert seen[0]["grad_norm"] == pytest.approx(gradient.double().norm().item(), rel=1e-3)
    shares = torch.linalg.svdvals(tensors["queue"][:16].double())
    shares /= shares.sum()
    assert seen[0]["effective_rank"] == pytest.approx(
        float((-shares @ shares.log()).exp()), rel=1e-2
    )
    assert seen[0]["peak_memory_gb"] > 0.1 and "mfu" not in seen[0]


def test_the_effective_rank_counts_directions():
    assert gauges.effective_rank(torch.eye(8)[:5]) == pytest.approx(5, abs=1e-4)
    assert gauges.effective_rank(torch.ones(2, 9, 8)) == pytest.approx(1, abs=1e-4)
    assert gauges.effective_rank(torch.full((4, 8), torch.nan)) is None


def test_an_h100_at_its_peak_would_take_30000_images_a_second(monkeypatch):
    """8.3 TFLOP for 256 images, at 989 TFLOP/s."""
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "NVIDIA H100 80GB HBM3")
    seconds = gauges.seconds_per_image_at_peak(mocofast.Config(), 4, torch.device("cuda"))
    assert seconds == pytest.approx(8.33e12 / 256 / 989e12, rel=0.02)
