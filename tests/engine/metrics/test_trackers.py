"""The real libraries: wandb offline, and mlflow on its default store."""

import base64
import json
import os
import shutil
import signal
import sqlite3
import struct
import subprocess
import sys
import threading
from contextlib import closing, suppress
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import mocofast
from mocofast.engine.metrics import gauges
from mocofast.engine.metrics.trackers import follower
from mocofast.engine.metrics.trackers.services import SERVICES
from tests.forked import Forked
from tests.support import finish, flags, losses, newest, rows, start, tiny

READ_MLFLOW = """
import json, mlflow
client = mlflow.MlflowClient()
(run,) = client.search_runs([client.get_experiment_by_name("mocofast").experiment_id])
history = client.get_metric_history(run.info.run_id, "loss")
print(json.dumps([run.data.params["model.arch"], sorted((m.step, m.value) for m in history)]))
"""


def wandb_records(run):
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
            found.append(record_type.FromString(payload))
            payload = b""
    return file.stem, found


def wandb_losses(run):
    name, records = wandb_records(run)
    logged = [
        {item.key or item.nested_key[0]: json.loads(item.value_json) for item in each.history.item}
        for each in records
    ]
    return name, [[row["_step"], row["loss"]] for row in logged if "loss" in row]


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
        "import time; from mocofast.engine.training.batch import BatchMaker as B\n"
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


@pytest.fixture
def offline(tmp_path, monkeypatch):
    """No service's variable is inherited, and none reports anywhere."""
    for name in [name for name in os.environ if name.startswith(("MLFLOW_", "WANDB_"))]:
        monkeypatch.delenv(name)
    local = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "DO_NOT_TRACK": "true"}
    local |= {"MLFLOW_DISABLE_TELEMETRY": "true", "HOME": str(tmp_path)}
    for name, value in (local | {"PYTHONPATH": os.pathsep.join(sys.path)}).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(follower, "_SECONDS_TO_FINISH", 99)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "run").mkdir()
    return tmp_path / "run"


def send(service, run, steps, ending="finished"):
    """What a follower does in one job."""
    sink = SERVICES[service](run, {"model.arch": "resnet18"})
    for step in range(1, steps + 1):
        sink.send({"step": step, "loss": 1 / step})
    sink.close(ending)


def mlflow_runs(store):
    """Each run's experiment, status and steps."""
    query = """SELECT experiment_id, status, count(step) FROM runs LEFT JOIN metrics
               USING (run_uuid) GROUP BY run_uuid ORDER BY start_time"""
    with closing(sqlite3.connect(store)) as database:
        return database.execute(query).fetchall()


@pytest.mark.slow
def test_mlflow_keeps_its_store_from_any_folder_and_is_told_each_ending(offline, monkeypatch):
    mlflow = pytest.importorskip("mlflow")
    run, home, other = offline, offline.with_name("a b%20"), offline.with_name("other")

    def job(folder, steps, ending, uri=None):
        folder.mkdir(exist_ok=True)
        monkeypatch.chdir(folder)
        mlflow.set_tracking_uri(None)  # As in a new process.
        if uri:
            monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
        send("mlflow", run, steps, ending)
        mlflow.set_tracking_uri(None)

    monkeypatch.setenv("MLFLOW_EXPERIMENT_ID", "0")
    job(home, 2, "interrupted")
    assert mlflow_runs(home / "mlflow.db") == [(0, "KILLED", 2)]
    job(other, 3, "failed")
    assert mlflow_runs(home / "mlflow.db") == [(0, "FAILED", 3)]
    job(other, 4, "finished", "sqlite:///mlflow.db")
    assert mlflow_runs(home / "mlflow.db") == [(0, "FINISHED", 4)]
    assert not list(other.iterdir())

    # Another store that is named gets the whole run, and the first one is not forgotten.
    shutil.copy(home / "mlflow.db", other / "new.db")
    with closing(sqlite3.connect(other / "new.db")) as database:
        database.executescript("DELETE FROM metrics; DELETE FROM runs;")
    monkeypatch.delenv("MLFLOW_EXPERIMENT_ID")
    job(other, 5, "finished", "sqlite:///new.db")
    assert mlflow_runs(other / "new.db") == [(1, "FINISHED", 5)]
    job(home, 6, "finished", "sqlite:///mlflow.db")
    assert mlflow_runs(home / "mlflow.db") == [(0, "FINISHED", 6)]


@pytest.mark.slow
def test_wandb_takes_its_id_and_folder_and_is_told_each_ending(offline, tmp_path, monkeypatch):
    wandb = pytest.importorskip("wandb")
    monkeypatch.setenv("WANDB_RUN_ID", "mine")
    monkeypatch.setenv("WANDB_DIR", str(tmp_path / "shared"))
    of_another_program = tmp_path / "shared/wandb/offline-run-20200101_000000-mine"
    of_another_program.mkdir(parents=True)
    for steps, ending, code in (1, "interrupted", 255), (2, "failed", 1), (3, "finished", 0):
        send("wandb", offline, steps, ending)
        wandb.teardown()
        name, found = wandb_losses(tmp_path / "shared")
        assert (name, len(found)) == ("run-mine", steps)
        records = wandb_records(tmp_path / "shared")[1]
        assert [each.exit.exit_code for each in records if each.HasField("exit")] == [code]
    assert of_another_program.exists() and not (offline / "wandb").exists()


STUB_WANDB = """
import pathlib, types
def init(dir, **_):
    return types.SimpleNamespace(
        step=0, log=lambda *_, **__: None, settings=types.SimpleNamespace(sync_dir=dir),
        config=types.SimpleNamespace(update=lambda *_, **__: None),
        finish=lambda code: pathlib.Path(dir, "exit").write_text(str(code)),
    )
"""


@pytest.fixture
def stub_wandb(offline, tmp_path, monkeypatch):
    (tmp_path / "wandb.py").write_text(STUB_WANDB)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))
    return offline


@pytest.mark.parametrize(
    ("on_metrics", "code"),
    [(None, "0"), (lambda _: signal.raise_signal(signal.SIGTERM), "255"), (lambda _: 1 / 0, "1")],
    ids=["finished", "interrupted", "failed"],
)
def test_the_follower_passes_on_how_training_ended(images, stub_wandb, on_metrics, code):
    with suppress(ZeroDivisionError):
        changes = {"log.to": ["wandb"], "train.stop_at_step": 3}
        mocofast.pretrain(tiny(images, stub_wandb, changes), on_metrics)
    assert (stub_wandb / "exit").read_text() == code


def follow_a_killed_job(service, run):
    (run / "config.yaml").write_text("model: {arch: resnet18}")
    (run / "metrics.jsonl").write_text('{"step": 1, "loss": 1.0}\n')
    code = f"import pathlib, {follower.__name__} as f; f._SECONDS_TO_FINISH = 300\n"
    code += f"f.follow({service!r}, pathlib.Path({str(run)!r}))"
    done = subprocess.run([sys.executable, "-c", code], input=b"", capture_output=True, check=False)
    return (done.stdout + done.stderr).decode()


def test_a_job_that_is_killed_has_failed(stub_wandb):
    follow_a_killed_job("wandb", stub_wandb)
    assert (stub_wandb / "exit").read_text() == "1"


@pytest.mark.slow
@pytest.mark.parametrize("answers", [True, False])
def test_a_tracking_uris_secrets_are_used_but_not_printed_or_stored(offline, monkeypatch, answers):
    pytest.importorskip("mlflow")
    seen = set()

    class Server(BaseHTTPRequestHandler):
        def do_GET(self):
            seen.add(self.headers["Authorization"])
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            self.send_response(200)
            self.end_headers()
            info = {"run_id": "abc", "experiment_id": "0", "lifecycle_stage": "active"}
            self.wfile.write(json.dumps({"run": {"info": info}}).encode())

        do_POST = do_GET

    with HTTPServer(("127.0.0.1", 0), Server, bind_and_activate=False) as server:
        server.server_bind()  # Until it listens, it refuses connections.
        if answers:
            server.server_activate()
            threading.Thread(target=server.serve_forever, daemon=True).start()
        address = f"127.0.0.1:{server.server_port}/"
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://me:hunter2@{address}?sig=hunter3")
        monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "1")
        monkeypatch.setenv("MLFLOW_EXPERIMENT_ID", "0")
        output = follow_a_killed_job("mlflow", offline)
        if answers:
            server.shutdown()
            assert seen == {f"Basic {base64.b64encode(b'me:hunter2').decode()}"}
    stored = "".join(file.read_text() for file in offline.iterdir())
    assert address in output and "hunter" not in output + stored
    assert (address in stored) == answers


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
def test_on_metrics_gets_each_row_with_the_gradients_norm(images, tmp_path, monkeypatch, precision):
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
    seconds = gauges.seconds_per_image_at_peak(mocofast.Config(), torch.device("cuda"))
    assert seconds == pytest.approx(8.33e12 / 256 / 989e12, rel=0.02)
