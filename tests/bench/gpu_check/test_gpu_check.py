import gzip
import json
import sys
import time
from pathlib import Path

import pytest

from mocofast import Config
from mocofast.bench.gpu_check import parts as gpu_check_parts
from mocofast.bench.gpu_check import runner as gpu_check
from mocofast.bench.gpu_check.parts import Part, Setting, first_round, on_request, second_round
from mocofast.bench.run import pair_with_baselines
from tests.support import finish, start, wait_until


@pytest.mark.slow
def test_the_gpu_check_at_toy_size(tmp_path):
    command = sys.executable, "-m", "mocofast.bench.gpu_check", "--toy", "--out", tmp_path
    for number in (1, 2):
        finish(start(*command, f"--round={number}"))
    report = json.loads((tmp_path / "gpu-check.json").read_text())
    assert report["device"].startswith("CPU") and report["versions"]["torch"]
    assert {part["status"] for part in report["parts"].values()} == {"ok"}

    rows = report["rows"]
    assert any(row["component"] == "teacher" for row in rows)
    components = {"momentum update", "loss", "BN block", "optimizer", "shuffle", "step", "loader"}
    assert {row["component"] for row in rows if row["baseline"] == "paper"} >= components
    assert all(row["kernels"] == "C++ (batch_norm)" for row in rows)
    # The fused update's time is a difference of two, which noise may take below zero.
    fused = [row for row in rows if "a part of the optimizer" in row["name"]]
    assert fused and all(row["speedup"] > 0 for row in rows if row not in fused)
    folds = {row["baseline"] for row in rows if row["component"] == "folded block"}
    assert folds == {"unfolded", "eager"}
    assert {row["component"] for row in rows if row["baseline"] == "eager"} >= components - {
        "loader"
    }
    steps = {row["baseline"] for row in rows if row["component"] == "step"}
    assert steps == {"paper", "eager", "tuned, whole-batch BN, not compiled"}
    assert "convolution" in (tmp_path / "time-by-kernel.txt").read_text()
    assert json.loads(gzip.decompress((tmp_path / "trace.json.gz").read_bytes()))["traceEvents"]


def test_our_step_and_job_come_first_and_nothing_compiles_beside_other_work(tmp_path):
    setting = Setting(False, tmp_path, tmp_path, tmp_path, "nvjpeg", tmp_path)
    first, second = first_round(setting), second_round(setting)
    assert [part.name for part in first[:3]] == ["step", "job", "pretrain"]
    assert sum(part.limit_s for part in first[:3]) <= 180 + 60  # The step also tunes.
    assert all(part.timed for part in second)
    for part in first + on_request(setting):
        for command in part.commands:
            if "pretrain" in command or "tune" in command:
                assert {"--train.kernels=triton", "--train.cuda_graph=True"} <= set(command)
            elif any(word.startswith("--measurements") for word in command):
                assert "--no-fallback" in command


def test_the_main_job_keeps_v2s_sizes_on_one_batch_of_images(tmp_path):
    (command,) = first_round(Setting(False, tmp_path, tmp_path, tmp_path, "cpu", None))[2].commands
    flags = (word[2:].split("=") for word in command if word.startswith(("--train.", "--moco.")))
    config = Config.preset("v2").override({k: int(v) for k, v in flags if v.isdigit()}).fitted(256)
    sizes = config.train.batch_size, config.moco.bn_group_size, config.moco.queue_size
    assert sizes == (256, 32, 65536)


def python_part(name, code, limit_s=60):
    return Part(name, limit_s, [[sys.executable, "-c", code]])


def test_a_part_that_runs_out_of_time_keeps_what_it_had(tmp_path, monkeypatch):
    """Its time is up once it has measured one case, whatever the machine's load."""
    measured = {"component": "c", "name": "n", "contender": "ours", "ms": 2, "images": 0}
    code = f"""
import json, pathlib, subprocess, time
rank = subprocess.Popen(["sleep", "600"], start_new_session=True)
print("rank", rank.pid)
pathlib.Path({str(tmp_path)!r}, "slow.jsonl").write_text(json.dumps({measured}) + "\\n")
time.sleep(600)
"""
    run_command = gpu_check._run_command

    class Deadline(float):
        def __sub__(self, now):
            wait_until((tmp_path / "slow.jsonl").exists)
            return 0.5

    monkeypatch.setattr(gpu_check, "_run_command", lambda *a: run_command(*a[:2], Deadline()))
    assert not gpu_check.run_parts([python_part("slow", code)], {"parts": {}}, tmp_path, 1e18)
    report = json.loads((tmp_path / "gpu-check.json").read_text())
    assert report["parts"]["slow"]["status"] == "timed out"
    assert [row["ms"] for row in report["rows"]] == [2]
    status = Path("/proc", (tmp_path / "slow.log").read_text().split()[1], "status")
    wait_until(lambda: not status.exists() or "zombie" in status.read_text())


def test_unused_time_passes_to_the_next_part(tmp_path, monkeypatch):
    limits = []
    monkeypatch.setattr(
        gpu_check, "run_part", lambda part, **_: limits.append(part.limit_s) or {"status": "ok"}
    )
    parts = [Part(name, limit_s, []) for name, limit_s in {"a": 1e4, "b": 4e4, "c": 2e4}.items()]
    assert gpu_check.run_parts(parts, {"parts": {}}, tmp_path, 1e18)
    assert limits == pytest.approx([1e4, 5e4, 4e4], rel=0.1)


def test_a_failing_part_and_a_spent_budget_are_reported(tmp_path):
    failing = python_part("part", "raise SystemExit(3)")
    assert gpu_check.run_part(failing, tmp_path)["status"] == "failed with status 3"
    assert "not run" in gpu_check.run_part(failing, tmp_path, time.monotonic())["status"]


def test_skipped_steps_and_broken_kernels_are_failures(tmp_path):
    def status(judge):
        return gpu_check.run_part(Part("part", 60, [], judge), tmp_path)["status"]

    rows = [{"step": 1, "loss": 3.0}, {"step": 2, "loss": None}]
    assert status(lambda: gpu_check_parts.judge_run(rows, range(1, 2))) == "ok"
    assert "failed" in status(lambda: gpu_check_parts.judge_run(rows, range(1, 3)))
    paths = {"sgd kernel": "ptxas failed", "crop kernel": "ok", "apex": "not installed"}
    assert status(lambda: gpu_check_parts.judge_doctor(paths)) == "failed: not working: sgd kernel"


@pytest.mark.parametrize(("knn", "passes"), [(60.0, True), (50.0, False)])
def test_the_cifar10_part_is_held_to_the_published_curve(knn, passes):
    verdict = gpu_check_parts.judge_curve([{"epoch": 19}, {"epoch": 20, "knn_top1": knn}])
    assert verdict["curve"] == {20: {"ours": knn, "published": 61.38}}
    assert ("problem" not in verdict) == passes


def test_the_fastest_baseline_comes_first():
    def entry(contender, ms):
        return {"component": "c", "name": "n", "contender": contender, "ms": ms, "images": 8}

    rows = pair_with_baselines([entry("paper", 1500), entry("ours", 500), entry("eager", 400)])
    assert [(row["baseline"], row["speedup"]) for row in rows] == [("eager", 0.8), ("paper", 3)]
    assert rows[0]["images_per_s"] == 16
