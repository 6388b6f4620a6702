"""The tuner's GPU branches and the second stream, on the simulated device."""

import json
import re

import pytest
import torch

import mocofast
from mocofast.engine.distributed.ranks import Ranks
from mocofast.engine.methods.batch import BatchMaker
from mocofast.engine.runtime.choices import Choices
from mocofast.engine.runtime.plan import Runtime
from mocofast.engine.training import startup_check
from mocofast.engine.training.cuda_graph import step_runner
from mocofast.engine.training.kernel_calls import training_cases
from mocofast.engine.training.step import TrainStep
from mocofast.engine.training.tuning import trial, tuner
from mocofast.kernels.fold import layer
from tests.engine.training.tuning.handicaps import SMALL
from tests.simulated_gpu.device import simulated_gpu
from tests.simulated_gpu.modes import GPU
from tests.support import assert_same_tensors, shallow_resnet50, tiny

SMALLEST = {"train.batch_size": 4, "moco.bn_group_size": 2}


@pytest.mark.parametrize("graph", [False, True], ids=["eager", "graph"])
def test_the_key_stream_changes_no_bit_and_has_no_race(narrow, graph):
    def train(key_stream):
        choices = Choices(key_stream=key_stream)
        step = TrainStep(config, Runtime(Ranks(GPU), cuda_graph=graph, choices=choices), 100)
        streams = []
        for encoder in step.mechanism.encoders.values():
            encoder._encoder.head.register_forward_hook(
                lambda *_: streams.append(torch.cuda.current_stream())
            )
        with step_runner(step, make_batch) as run_step:
            for batch, _ in make_batch.stream([views] * 2, first=0):
                run_step(batch)
            assert (streams[-2] is not streams[-1]) == key_stream
            return step.snapshot()

    config = tiny(changes=SMALLEST)
    with simulated_gpu():
        make_batch = BatchMaker(config, Ranks(GPU), 100)
        views = make_batch.noise()
        torch.cuda.synchronize()  # As the loader does.
        assert_same_tensors(train(key_stream=True), train(key_stream=False))


def test_the_first_run_tunes_at_start_up_and_the_next_does_not(
    images, tmp_path, narrow, monkeypatch, capsys
):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(tuner, "INTERPRETED", False)
    monkeypatch.setattr(trial, "_LEAST_ROUNDS", 1)
    times, timed = iter([2.0, 1.0, 2.0]), trial._median_seconds
    monkeypatch.setattr(trial, "_median_seconds", lambda *args: timed(*args) and next(times))
    recipe = SMALLEST | {"train.kernels": "torch", "train.cuda_graph": True}
    for run, tunes in ("first", True), ("second", False):
        with simulated_gpu():
            mocofast.pretrain(tiny(images, tmp_path / run, recipe | {"train.stop_at_step": 1}))
        assert ("key_stream = True won" in capsys.readouterr().err) == tunes
        assert json.loads((tmp_path / run / "choices.json").read_text())["choices"]["key_stream"]


def test_a_graph_of_the_folds_kernels_gives_the_plain_steps_gradient(monkeypatch):
    def gradient(device, **runtime):
        ranks = Ranks(device)
        step = TrainStep(config, Runtime(ranks, **runtime), 100)
        # Shifts that keep the ReLUs' inputs away from zero, where rounding would pick the side.
        shifts = {
            n: t + 3 for n, t in step.snapshot().items() if re.match(r"[qk].*\.bn\d\.bias", n)
        }
        step.restore(shifts, allow_missing=True)
        make_batch = BatchMaker(config, ranks, 100)
        with step_runner(step, make_batch) as run_step:
            run_step(make_batch(views._replace(pixels=views.pixels.to(device)), 0))
            velocities = (t for n, t in step.snapshot().items() if n.startswith("velocity."))
            return torch.cat([velocity.flatten() for velocity in velocities])

    shallow_resnet50(monkeypatch)
    monkeypatch.setattr("mocofast.engine.training.cuda_graph._WARM_UP_CALLS", 0)
    config, cpu = tiny(changes=SMALL), torch.device("cpu")
    views = BatchMaker(config, Ranks(cpu), 100).noise()
    with simulated_gpu():
        choices = Choices(key_stream=True).with_folded_stages((1, 2))
        folded = gradient(GPU, kernels=frozenset({"fold"}), cuda_graph=True, choices=choices)
    plain = gradient(cpu)
    assert (folded - plain).norm() < 0.01 * plain.norm()


def test_a_faulty_fold_gives_way_to_unfolded_layers_that_are_checked(monkeypatch):
    def of_the_fold(config, runtime):
        asked.append(runtime.choices.folded_stages)
        return [case for case in training_cases(config, runtime) if case.kernel == "fold"]

    asked = []
    shallow_resnet50(monkeypatch)
    monkeypatch.setattr(startup_check, "training_cases", of_the_fold)
    monkeypatch.setattr(layer, "outer_products", lambda *args: 1 / 0)
    with simulated_gpu():
        stored = Choices(fold_stage_1=True)
        runtime = startup_check.checked_runtime(tiny(changes=SMALL), Ranks(GPU), stored)
    assert asked == [(1,), ()] and runtime.choices == Choices()
    assert "fold" not in runtime.kernels and "`fold` FAILED" in runtime.notes[-1]
