"""The tuner's GPU branches and the second stream, on the simulated device."""

import json
import re
from dataclasses import replace

import pytest
import torch

import mocofast
from mocofast.engine.distributed.ranks import Ranks
from mocofast.engine.flat_encoder import FlatEncoder
from mocofast.engine.optim.gradients import GradientSum
from mocofast.engine.runtime.choices import Choices
from mocofast.engine.runtime.plan import Runtime
from mocofast.engine.training import startup_check
from mocofast.engine.training.batch import BatchMaker
from mocofast.engine.training.cuda_graph import step_runner
from mocofast.engine.training.kernel_calls import training_cases
from mocofast.engine.training.step import TrainStep
from mocofast.engine.training.tuning import trial, tuner
from mocofast.kernels.fold import layer
from tests.engine.steps import checked_with
from tests.engine.training.tuning.handicaps import SMALL
from tests.simulated_gpu.device import simulated_gpu
from tests.simulated_gpu.modes import GPU
from tests.support import assert_same_tensors, shallow_resnet50, tiny

SMALLEST = {"train.batch_size": 4, "moco.bn_group_size": 2}


@pytest.mark.parametrize("graph", [False, True], ids=["eager", "graph"])
@pytest.mark.parametrize("stream", ["key_stream", "gradient_stream"])
def test_a_side_stream_changes_no_bit_and_has_no_race(monkeypatch, stream, graph):
    def train(is_on):
        step = TrainStep(
            config, Runtime(Ranks(GPU), cuda_graph=graph, choices=Choices(**{stream: is_on})), 100
        )
        with step_runner(step, make_batch) as run_step:
            for batch, _ in make_batch.stream([views] * 2, first=0):
                run_step(batch)
            # The last of each kind: a warm-up runs on a stream of its own.
            assert (streams[stream] is not streams["queries"]) == is_on
            return step.snapshot()

    def note_stream(kind, result):
        streams[kind] = torch.cuda.current_stream()
        return result

    def collect(self, bucket):
        note_stream(
            "queries" if bucket is self._last else "gradient_stream", _collect(self, bucket)
        )

    def encode(self, *inputs):
        return note_stream(
            "queries" if torch.is_grad_enabled() else "key_stream", call(self, *inputs)
        )

    streams, _collect, call = {}, GradientSum._collect, FlatEncoder.__call__
    monkeypatch.setattr(GradientSum, "_collect", collect)
    monkeypatch.setattr(FlatEncoder, "__call__", encode)
    monkeypatch.setattr("mocofast.engine.optim.gradients._BUCKET_ELEMENTS", 100_000)
    config = tiny(changes=SMALLEST)
    with simulated_gpu():
        make_batch = BatchMaker(config, Ranks(GPU), 100)
        views = make_batch.random_views()
        torch.cuda.synchronize()  # As the loader does.
        assert_same_tensors(train(is_on=True), train(is_on=False))


@pytest.mark.slow
def test_each_new_run_goes_on_with_the_tuning_that_the_last_had_no_time_for(
    images, tmp_path, monkeypatch, capsys
):
    def seconds(self, choices):
        return 1.0 + choices.key_stream - 0.5 * (choices.stem == "unshuffled")

    def start(run, stop=1):
        with simulated_gpu():
            mocofast.pretrain(tiny(images, tmp_path / run, recipe | {"train.stop_at_step": stop}))
        choices = json.loads((tmp_path / run / "choices.json").read_text())["choices"]
        return re.findall(r"tuning: (.*?):", capsys.readouterr().err), choices

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(tuner, "INTERPRETED", False)
    monkeypatch.setattr(trial.Trials, "seconds", seconds)
    recipe = SMALLEST | {"train.kernels": "torch", "train.cuda_graph": True}
    with monkeypatch.context() as hurried:
        hurried.setattr("mocofast.engine.training.phases.START_UP_BUDGET_S", 1e-9)
        verdicts, first = start("first")
    assert verdicts == ["stem = unshuffled won"] and first["key_stream"]
    assert start("first", stop=2) == ([], first)
    verdicts, second = start("second")
    assert verdicts == [
        "stem = padded lost",
        "gradient_stream = False lost",
        "key_stream = False won",
    ]
    assert second == first | {"key_stream": False}
    assert start("third") == ([], second)


@pytest.mark.slow
def test_a_trial_of_the_default_step_and_of_each_stem_passes(monkeypatch):
    monkeypatch.setattr(trial, "_LEAST_ROUNDS", 1)
    monkeypatch.setattr(trial, "_LEAST_SECONDS", 0)
    config = tiny(changes=SMALLEST | {"train.kernels": "torch", "train.cuda_graph": True})
    with simulated_gpu():
        runtime = startup_check.checked_runtime(config, Ranks(GPU))
        trials = trial.Trials(config, runtime)
        assert runtime.choices.key_stream and runtime.choices.gradient_stream
        for layout in ("plain", "padded", "unshuffled"):
            assert trials.seconds(replace(runtime.choices, stem=layout)) > 0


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
            run_step(make_batch(views._replace(groups={"whole": views.pixels.to(device)}), 0))
            velocities = (t for n, t in step.snapshot().items() if n.startswith("velocity."))
            return torch.cat([velocity.flatten() for velocity in velocities])

    shallow_resnet50(monkeypatch, width=0.25)
    monkeypatch.setattr("mocofast.engine.training.cuda_graph._WARM_UP_CALLS", 0)
    config, cpu = tiny(changes=SMALL), torch.device("cpu")
    views = BatchMaker(config, Ranks(cpu), 100).random_views()
    with simulated_gpu():
        choices = Choices(key_stream=True, gradient_stream=True).with_folded_stages((1, 2))
        folded = gradient(GPU, kernels=frozenset({"fold"}), cuda_graph=True, choices=choices)
    plain = gradient(cpu)
    assert (folded - plain).norm() < 0.01 * plain.norm()


def test_a_faulty_fold_gives_way_to_unfolded_layers_that_are_checked(monkeypatch):
    def of_the_fold(config, runtime):
        asked.append(runtime.choices.folded_stages)
        return [case for case in training_cases(config, runtime) if case.kernel == "fold"]

    asked = []
    shallow_resnet50(monkeypatch, width=0.25)
    monkeypatch.setattr(startup_check, "training_cases", of_the_fold)
    monkeypatch.setattr(layer, "_IN_TRITON", layer._IN_TRITON._replace(outer_products=None))
    with simulated_gpu():
        stored = Choices(fold_stage_1=True)
        runtime = checked_with(tiny(changes=SMALL), Ranks(GPU), stored)
    assert asked == [(1,), ()] and runtime.choices == Choices()
    assert "fold" not in runtime.kernels and "`fold` FAILED" in runtime.notes[-1]
