import json
import sys

import pytest
import torch

from mocofast.bench import gpu_check
from mocofast.bench.baselines import GroupedNorm, StockStep, concatenation_free_loss, queue_loss
from mocofast.bench.run import pair_with_baselines
from mocofast.engine.ranks import Ranks
from mocofast.engine.runtime import Runtime
from tests.support import finish, start, tiny


def test_the_gpu_check_at_toy_size(tmp_path):
    command = sys.executable, "-m", "mocofast.bench.gpu_check", "--toy", "--budget=550"
    finish(start(*command, "--out", tmp_path))
    report = json.loads((tmp_path / "gpu-check.json").read_text())
    assert report["device"].startswith("CPU") and report["versions"]["torch"]
    assert {part["status"] for part in report["parts"].values()} == {"ok"}

    outputs = [part["output"] for part in report["parts"].values()]
    rows = [row for output in outputs if isinstance(output, dict) for row in output.get("rows", [])]
    components = {"momentum update", "loss", "BN block", "optimizer", "shuffle", "step", "loader"}
    assert {row["component"] for row in rows if row["baseline"] == "paper"} >= components
    assert all(row["speedup"] > 0 for row in rows)


def test_a_failing_or_hanging_part_is_reported(tmp_path):
    def status(code, limit_s):
        part = gpu_check.Part("part", limit_s, [(sys.executable, "-c", code)])
        return gpu_check.run_part(part, limit_s, tmp_path / "log")["status"]

    assert status("raise SystemExit(3)", 60) == "failed with status 3"
    assert status("import time; time.sleep(600)", 1) == "timed out after 1 s"


@pytest.mark.parametrize(("knn", "passes"), [(60.0, True), (50.0, False)])
def test_the_cifar10_part_is_held_to_the_published_curve(knn, passes):
    verdict = gpu_check.judge("cifar10", [{"epoch": 19}, {"epoch": 20, "knn_top1": knn}])
    assert verdict["curve"] == {20: {"ours": knn, "published": 61.38}}
    assert (verdict["status"] == "ok") == passes


def test_the_speedup_is_per_call():
    def entry(contender, seconds, calls):
        facts = {"component": "c", "name": "n", "contender": contender, "calls": calls, "images": 8}
        return {"extra_info": facts, "stats": {"median": seconds, "iqr": 0}}

    (row,) = pair_with_baselines([entry("ours", 2, 4), entry("paper", 1.5, 1)])
    assert (row["speedup"], row["ms"], row["images_per_s"]) == (3, 500, 16)


@pytest.mark.parametrize("fold", [True, False])
def test_the_baselines_group_their_batch_norm(fold):
    x = torch.randn(6, 4, 3, 5)
    y = GroupedNorm(4, groups=2, fold=fold)(x)
    group = slice(1, None, 2) if fold else slice(3, None)
    torch.testing.assert_close(y[group], torch.nn.BatchNorm2d(4)(x[group]))


def test_the_baselines_compute_the_same_loss():
    q, k, queue = torch.nn.functional.normalize(torch.randn(3, 20, 8), dim=2)
    torch.testing.assert_close(
        concatenation_free_loss(q, k, queue, 0.2), queue_loss(q, k, queue, 0.2)
    )


def trace_as_one_graph(function):
    """A graph break would slow the tuned baseline, and flatter us."""
    return torch.compile(function, backend="eager", fullgraph=True)


@pytest.mark.parametrize("compile", [None, trace_as_one_graph], ids=["paper", "tuned"])
def test_the_baselines_do_a_whole_step(compile):
    step = StockStep(tiny(), Runtime(Ranks(torch.device("cpu"))), 2, compile)
    state = [step.query.conv1.weight, step.key.conv1.weight, step.key.bn1.running_mean, step.queue]
    before = [tensor.detach().clone() for tensor in state]
    step()
    assert not any(map(torch.equal, state, before))
