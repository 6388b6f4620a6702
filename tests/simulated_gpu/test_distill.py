"""Both presets of distillation on the simulated device. Any race fails the test."""

import numpy as np
import pytest
import torch

from mocofast.engine.teacher import teacher_pass
from tests.engine.teacher.teachers import assert_features, distil, files_of, targets
from tests.simulated_gpu.device import simulated_gpu
from tests.simulated_gpu.test_training import GRAPH
from tests.support import assert_same_tensors, losses, newest

each_preset = pytest.mark.parametrize("preset", ["distill", "distill-dense"])


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    monkeypatch.setattr(teacher_pass, "_MOST_IMAGES_AT_A_TIME", 16)
    monkeypatch.setitem(teacher_pass._BATCHES_A_ROUND, "cuda", 2)


@pytest.mark.slow
@each_preset
def test_a_graph_gives_the_eager_steps_and_the_cpus_losses(images, tmp_path, preset):
    with simulated_gpu() as device:
        for out, graph, stop in ("graph", True, 2), ("graph", True, 6), ("eager", False, 6):
            changes = GRAPH | {"train.cuda_graph": graph, "train.stop_at_step": stop}
            distil(images, tmp_path / out / "run", changes | {"data.backend": "cpu"}, preset)
    assert device.graphs
    assert_same_tensors(*(newest(tmp_path / out / "run")["tensors"] for out in ("graph", "eager")))
    distil(images, tmp_path / "cpu/run", {}, preset)
    assert losses(tmp_path / "graph/run")[:3] == pytest.approx(
        losses(tmp_path / "cpu/run")[:3], abs=2e-3
    )
    if preset == "distill":
        assert_features(targets(tmp_path / "graph/run"), targets(tmp_path / "cpu/run"))


def test_a_graph_takes_a_dataset_with_groups(images, tmp_path):
    lines = (f"{file},{number // 2}" for number, file in enumerate(files_of(images)))
    (tmp_path / "list.csv").write_text("\n".join(["path,patient", *lines]))
    changes = GRAPH | {"data.group_column": "patient", "train.growth": [], "data.backend": "cpu"}
    with simulated_gpu():
        assert distil(tmp_path / "list.csv", tmp_path / "run", changes)["step"] == 6


@pytest.mark.slow
@each_preset
def test_the_kernels_and_16_bits_give_the_plain_losses(images, tmp_path, preset):
    shared = {"train.stop_at_step": 2, "train.growth": [], "data.backend": "cpu"}
    with simulated_gpu():
        fast = {"train.kernels": "triton", "train.cuda_graph": True, "train.precision": "fp16"}
        distil(images, tmp_path / "fast", shared | fast, preset)
    distil(images, tmp_path / "plain", shared, preset)
    assert losses(tmp_path / "fast") == pytest.approx(losses(tmp_path / "plain"), abs=1e-2)


@pytest.mark.parametrize("fault", [None, "wrong", "raises"])
def test_a_long_pass_is_compiled_unless_that_fails(images, tmp_path, monkeypatch, capfd, fault):
    calls = []

    def compiled(function, **_):
        def run(pixels):
            calls.append(len(pixels))
            if fault == "raises":
                raise RuntimeError("no compiler")
            return [each * (2 if fault else 1) for each in function(pixels)]

        return run

    monkeypatch.setattr(torch, "compile", compiled)
    changes = {"train.stop_at_step": 1, "train.cuda_graph": False, "data.backend": "cpu"}
    changes |= {"train.growth": []}
    monkeypatch.setattr("mocofast.engine.runtime.plan.choose_kernels", lambda *_: frozenset())
    with simulated_gpu():
        distil(images, tmp_path / "short/run", changes)
        assert calls == []
        monkeypatch.setattr(teacher_pass, "_LEAST_FLOPS_TO_COMPILE", 1e6)
        distil(images, tmp_path / "long/run", changes)
    assert len(calls) == (1 if fault else 1 + 7)
    assert ("FAILED its check" in capfd.readouterr().err) == bool(fault)
    assert np.array_equal(targets(tmp_path / "long/run"), targets(tmp_path / "short/run"))
