"""The GPU branches of the product, on the simulated device. Any race fails the test."""

import json
import os
import shutil
import sys
import time
from contextlib import closing
from dataclasses import asdict
from functools import cache
from unittest.mock import patch

import numpy as np
import pytest
import torch

import mocofast
from mocofast.bench import timing
from mocofast.cli import main
from mocofast.data.backends.choice import choose_loader, why_unavailable
from mocofast.data.backends.nvjpeg import NvjpegBackend
from mocofast.data.cache.shared import SharedImages
from mocofast.data.config import AugmentConfig, DataConfig
from mocofast.data.index.cache import open_index
from mocofast.data.loader import Loader
from mocofast.data.sampling.sampler import Sampler
from mocofast.engine.distributed.ranks import Ranks, join_ranks
from mocofast.engine.inputs import make_loader
from mocofast.engine.models.resnet import ARCHITECTURES
from mocofast.engine.runtime.hardware import H100
from mocofast.engine.runtime.plan import Runtime, plan_runtime
from mocofast.engine.training.batch import BatchMaker
from mocofast.engine.training.cuda_graph import captured
from mocofast.engine.training.loop import Loop
from mocofast.engine.training.method_step import Update
from mocofast.engine.training.tuning.store import ChoiceStore
from mocofast.kernels import queue_info_nce
from mocofast.kernels.launch import observe_launches
from tests.engine.steps import ALONE
from tests.simulated_gpu.device import simulated_gpu
from tests.simulated_gpu.modes import GPU
from tests.simulated_gpu.timeline import Event
from tests.support import (
    V3,
    assert_same_tensors,
    assert_same_training,
    cli,
    finish,
    flags,
    free_port,
    losses,
    newest,
    rows,
    shallow_resnet50,
    small_run,
    start_ranks,
    start_warm,
    three_comparable_steps,
    tiny,
    two_views,
)

SIMULATED = (sys.executable, "-m", "tests.simulated_gpu")
GRAPH = {"train.kernels": "torch", "train.cuda_graph": True}


def on_cpu(images, folder, changes):
    """The plain run, and its state at the start."""
    mocofast.pretrain(tiny(images, folder / "plain", changes))
    mocofast.pretrain(tiny(images, folder / "start", changes | {"train.stop_at_step": 0}))
    return folder / "plain", folder / "start"


@pytest.mark.slow
def test_the_tuned_path_gives_the_plain_cpu_runs_losses_and_weights(images, three_steps, tmp_path):
    backend = "cpu" if why_unavailable("dali", GPU) else "dali"
    shared = three_steps | {"data.backend": backend, "data.color": "fused", "data.workers": 1}
    tuned = shared | {"train.kernels": "triton", "train.cuda_graph": "true"}
    _, errors = finish(
        start_warm(*SIMULATED, "pretrain", *flags(images, tmp_path / "tuned", tuned))
    )
    for choice in ("simulated GPU", "(batch_norm, color, crop, info_nce, sgd)", "CUDA graph"):
        assert choice in errors
    assert_same_training(tmp_path / "tuned", *on_cpu(images, tmp_path, shared))


@pytest.mark.slow
def test_the_choices_of_an_h100_give_the_plain_runs_losses_and_weights(
    images, tmp_path, monkeypatch
):
    """The fold, both streams and the graph, as planned for `v2`. Only the network is smaller."""
    small = ARCHITECTURES["resnet50"]._replace(depths=(2, 1, 1, 1), width=0.25)
    monkeypatch.setitem(ARCHITECTURES, "resnet50", small)
    monkeypatch.setattr("mocofast.engine.training.cuda_graph._WARM_UP_CALLS", 1)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    expected = plan_runtime(
        mocofast.Config().override({"train.cuda_graph": True}), ALONE, H100
    ).choices
    assert expected.folded_stages and expected.key_stream and expected.gradient_stream

    network = {"model.arch": "resnet50"}
    shared = network | three_comparable_steps(images, tmp_path / "calm", network)
    tuned = tiny(
        images, tmp_path / "tuned", shared | {"train.kernels": "triton", "train.cuda_graph": True}
    )
    with simulated_gpu() as device, observe_launches((launches := []).append):
        ChoiceStore(tuned, plan_runtime(tuned, Ranks(GPU), H100)).cache(expected)
        mocofast.pretrain(tuned)
    assert json.loads((tmp_path / "tuned/choices.json").read_text())["choices"] == asdict(expected)
    assert device.graphs and "multiply_kernel" in {each.kernel.fn.__name__ for each in launches}
    assert_same_training(tmp_path / "tuned", *on_cpu(images, tmp_path, shared))


@pytest.mark.slow
def test_two_ranks_monitor_save_and_resume(images, val_images, three_steps, tmp_path):
    monitor = {"monitor.train": val_images, "monitor.val": val_images}
    recipe = three_steps | monitor | {"train.batch_size": 32, "train.log_every": 2}
    for stop in (2, 3):
        changes = recipe | GRAPH | {"train.stop_at_step": stop, "data.workers": 1}
        command = [*SIMULATED, "pretrain", *flags(images, tmp_path / "run", changes)]
        errors = [finish(process)[1] for process in start_ranks([command] * 2)]
        assert "NCCL, 2 ranks" in errors[0] and "CUDA graph" in errors[0]
    assert_same_training(tmp_path / "run", *on_cpu(images, tmp_path, recipe))
    assert "knn_top1" in rows(tmp_path / "run")[-1]


@pytest.fixture
def one_rank_group():
    group = {"RANK": 0, "WORLD_SIZE": 1, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    with patch.dict(os.environ, {name: str(value) for name, value in group.items()}):
        yield


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_a_resume_is_exact_and_the_host_stays_one_step_ahead(images, tmp_path, precision):
    recipe = GRAPH | {"train.precision": precision, "train.log_every": 100, "data.image_size": 17}
    recipe |= {"train.batch_size": 8, "moco.bn_group_size": 4, "data.backend": "memory"}
    with simulated_gpu() as device:
        for out, stop in ("whole", 5), ("parts", 1), ("parts", 5):
            mocofast.pretrain(tiny(images, tmp_path / out, recipe | {"train.stop_at_step": stop}))
    assert_same_tensors(*(newest(tmp_path / out)["tensors"] for out in ("whole", "parts")))
    assert device.graphs[0].most_replays_in_flight == 2


@pytest.mark.slow
@pytest.mark.parametrize(
    "changes",
    [
        {"optim.name": "lars", "moco.bn_group_size": 8, "train.micro_batch_size": 8},
        {"optim.name": "adamw", "model.arch": "timm/test_convnext", "model.drop_path": 0.3},
    ],
    ids=["resnet", "timm"],
)
def test_a_graph_of_v3_bakes_in_no_rate_step_count_or_mask(images, tmp_path, changes):
    schedules = {"moco.momentum_schedule": "cosine", "optim.schedule": "cosine_by_step"}
    recipe = V3 | changes | schedules | {"train.epochs": 1, "train.stop_at_step": 3}
    with simulated_gpu():
        for out, graph in ("graph", True), ("eager", False):
            options = GRAPH | {"train.cuda_graph": graph, "data.backend": "cpu"}
            mocofast.pretrain(tiny(images, tmp_path / out, recipe | options))
    assert_same_tensors(*(newest(tmp_path / out)["tensors"] for out in ("graph", "eager")))


@pytest.mark.slow
def test_each_size_has_its_own_graph_and_the_last_one_is_gone(images, tmp_path):
    with simulated_gpu() as device:
        for out, graph in ("graph", True), ("eager", False):
            keys = small_run(images, tmp_path / out) | GRAPH | {"train.cuda_graph": graph}
            keys |= {"data.backend": "cpu"}
            mocofast.pretrain(mocofast.Config.preset("fast").override(keys))
    assert_same_tensors(*(newest(tmp_path / out)["tensors"] for out in ("graph", "eager")))
    assert len(device.graphs) == 1 + 3  # The largest size is also rehearsed.


@pytest.mark.slow
def test_fast_grows_twice_through_its_checked_kernels(images, tmp_path, monkeypatch):
    """With the fold, both streams, the graph and Muon's kernels. Only the network is smaller."""
    shallow_resnet50(monkeypatch, width=0.25)
    monkeypatch.setattr("mocofast.engine.training.cuda_graph._WARM_UP_CALLS", 1)
    keys = {"model.arch": "resnet50", "moco.bn_group_size": 8, "data.backend": "memory"}
    kernels = {"train.kernels": "triton", "train.fold": "always", "train.cuda_graph": True}
    fast = mocofast.Config.preset("fast")
    mocofast.pretrain(fast.override(small_run(images, tmp_path / "plain") | keys))
    with simulated_gpu(), observe_launches((launches := []).append):
        mocofast.pretrain(fast.override(small_run(images, tmp_path / "run") | keys | kernels))
    assert {"multiply_kernel", "muon_kernel"} <= {each.kernel.fn.__name__ for each in launches}
    assert [row["image_size"] for row in rows(tmp_path / "run")] == [16, 16, 24, 24, 24, 32]
    assert losses(tmp_path / "run") == pytest.approx(losses(tmp_path / "plain"), rel=0.05)
    choices = {file.name for file in (tmp_path / "run").glob("choices*")}
    assert choices == {"choices-16px.json", "choices-24px.json", "choices.json"}


def test_each_shuffle_is_issued_before_the_step_ahead_of_it():
    events = []

    class Noting(BatchMaker):
        def __call__(self, views, step):
            events.append(f"shuffle {step}")
            return super().__call__(views, step)

    def loaded():
        for _ in range(3):
            views = make_batch.random_views()
            torch.cuda.current_stream().synchronize()  # As the loader does.
            yield views

    with simulated_gpu():
        make_batch = Noting(tiny(), Ranks(GPU), 100)
        for step, (batch, _) in enumerate(make_batch.stream(loaded(), first=0)):
            batch.keys.sum()
            events.append(f"step {step}")
    assert events == ["shuffle 0", "shuffle 1", "step 0", "shuffle 2", "step 1", "step 2"]


@pytest.mark.parametrize("backend", ["dali", "nvjpeg", "cpu", "memory"])
def test_the_loaders_views_may_be_used_with_no_wait(images, backend):
    """No colour, since plain torch reads its programs on the host, which would hide a race."""
    if reason := why_unavailable(backend, GPU):
        pytest.skip(reason)
    plain = AugmentConfig(jitter_p=0, grey_p=0, blur_p=0)
    sampler = Sampler(count=100, batch_size=2, groups=two_views(plain, size=8))
    with simulated_gpu():
        config = DataConfig(image_size=8, backend=backend, workers=0)
        settings = choose_loader(config, GPU, frozenset({"crop"}))
        # Room for three images, so that one batch has images inside the cache and outside it.
        cache = SharedImages.create(100, 3 * 40 * 56 * 3) if backend in ("cpu", "memory") else None
        loader = Loader(open_index(images), settings, cache)
        with closing(loader.stream(sampler.plan, range(4))) as stream:
            sums = [views.pixels.sum() for views in stream]
        assert all(total.item() > 0 for total in sums)


def test_a_graph_waits_for_earlier_work_and_is_not_reset_in_flight():
    with simulated_gpu() as device:
        total = torch.zeros(1, device=GPU)
        with captured(lambda: total.add_(1)) as replay:
            replay()
    assert not device.graphs[0].was_reset_in_flight


@pytest.mark.parametrize("asked", [True, None])
def test_a_failed_capture_stops_the_run_and_names_the_remedy(images, tmp_path, monkeypatch, asked):
    commit = Update.commit
    monkeypatch.setattr(Update, "commit", lambda *args: args[-1].item() and commit(*args))
    monkeypatch.setattr("mocofast.engine.runtime.plan.INTERPRETED", False)
    config = tiny(images, tmp_path, GRAPH | {"train.cuda_graph": asked, "train.stop_at_step": 1})
    with simulated_gpu():
        with pytest.raises(mocofast.UsageError, match=r"(?s)is capturing.*cuda_graph false"):
            mocofast.pretrain(config)
        assert losses(tmp_path) == []
        assert mocofast.pretrain(config.override({"train.cuda_graph": False})).step == 1


@pytest.mark.parametrize("is_stuck", [False, True])
def test_after_an_error_the_step_is_saved_unless_the_device_is_stuck(
    images, tmp_path, monkeypatch, one_rank_group, is_stuck
):
    def fail(*args):
        if is_stuck:
            monkeypatch.setattr(Event, "synchronize", lambda _: time.sleep(5))
            monkeypatch.setattr("mocofast.engine.training.watchdog._SECONDS_FOR_THE_DEVICE", 0.01)
        raise mocofast.TrainingError("a rank is gone")

    monkeypatch.setattr(Loop, "_finish_step", fail)
    with simulated_gpu() as device, pytest.raises(mocofast.TrainingError):
        mocofast.pretrain(tiny(images, tmp_path, GRAPH))
    assert device.graphs[0].was_reset_in_flight == is_stuck
    assert len(list(tmp_path.glob("checkpoints/*.pt"))) == (0 if is_stuck else 1)
    assert os.environ["NCCL_GRAPH_REGISTER"] == "0" and not torch.distributed.is_initialized()


def test_nccl_without_graph_mixing_is_refused(images, tmp_path, one_rank_group):
    os.environ["NCCL_GRAPH_MIXING_SUPPORT"] = "0"
    with simulated_gpu(), pytest.raises(mocofast.UsageError, match="NCCL_GRAPH_MIXING_SUPPORT"):
        mocofast.pretrain(tiny(images, tmp_path, GRAPH))


def test_a_rank_that_sees_only_its_own_gpu_is_warned(one_rank_group, caplog):
    os.environ["LOCAL_RANK"] = "1"
    with simulated_gpu(gpus=1), join_ranks() as ranks:
        assert ranks.device == GPU
    assert "--gpus-per-node" in caplog.text


@pytest.mark.parametrize(("precision", "tf32"), [("fp32", False), ("bf16", True)])
def test_fp32_means_no_tf32(images, tmp_path, monkeypatch, precision, tf32):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    changes = {"train.precision": precision, "train.kernels": "torch", "train.stop_at_step": 0}
    with simulated_gpu():
        mocofast.pretrain(tiny(images, tmp_path, changes))
    assert torch.backends.cudnn.allow_tf32 == tf32


@pytest.mark.parametrize(("capability", "launches"), [((7, 5), 0), ((8, 0), 2)])
def test_the_public_loss_takes_triton_from_ampere_on(capability, launches):
    seen = []
    with simulated_gpu(capability), observe_launches(seen.append):
        vectors = torch.eye(16, device=GPU)
        queue_info_nce(vectors, vectors, vectors, 0.2)
    assert len(seen) == launches


@pytest.fixture
def broken_gpu_decoders(monkeypatch):
    decode = NvjpegBackend.decode_views
    monkeypatch.setattr(
        NvjpegBackend, "decode_views", lambda *args: [views.flip(-1) for views in decode(*args)]
    )
    monkeypatch.setitem(sys.modules, "nvidia.dali", None)


def test_a_loader_that_was_chosen_by_name_must_pass(images, broken_gpu_decoders):
    config = DataConfig(backend="nvjpeg", image_size=8)
    with simulated_gpu(), pytest.raises(mocofast.UsageError, match="nvjpeg backend FAILED"):
        make_loader(open_index(images), config, Runtime(Ranks(GPU)))


@pytest.mark.slow
def test_every_command_passes_over_the_loader_that_fails(
    images, val_images, trained, tmp_path, broken_gpu_decoders, capsys
):
    run = shutil.copytree(trained, tmp_path / "run")
    sets = "--train", val_images, "--val", val_images
    monitor = {"monitor.train": val_images, "monitor.val": val_images}
    training = flags(images, run, monitor | {"train.kernels": "torch", "train.stop_at_step": 6})
    training.append("--data.memory_gb=0")  # Or so few images would need no decoder on the GPU.
    with simulated_gpu():
        for command in (
            ["pretrain", *training],
            ["data", "preview", *training, f"--out={tmp_path}/views.png"],
            ["eval", "knn", run, *sets],
        ):
            result = cli(*command)
            errors = capsys.readouterr().err
            assert "nvjpeg backend FAILED" in errors and "loader       cpu" in errors
    assert rows(run)[-1]["knn_top1"] == result["top1"] == cli("eval", "knn", run, *sets)["top1"]


def test_doctor_checks_the_kernels(capsys):
    with simulated_gpu(capability=(7, 5)):
        assert main(["doctor", "--json"]) == 0
    paths = json.loads(capsys.readouterr().out)["fast_paths"]
    assert paths["batch_norm kernel"] == paths["ema kernel"] == paths["CUDA graph"] == "ok"
    assert "sm_80" in paths["color kernel"] and "no bf16" in paths["bf16"]


@pytest.mark.slow
def test_the_profile_times_each_backend_on_the_devices_clock(val_images, monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")  # The command unsets it for its own process.
    small = {"train.batch_size": 4, "moco.bn_group_size": 2}
    monkeypatch.setattr(timing, "_chosen_clock", cache(timing._chosen_clock.__wrapped__))
    with simulated_gpu():
        found = cli("profile", *flags(val_images, "", GRAPH | small), "--rounds=1")
    assert found["device"] == "simulated GPU"
    assert {stage["backend"] for stage in found["stages"]} >= {"nvjpeg", "cpu"}


def test_the_users_callables_are_timed_by_events():
    timing._larger_than_the_cache.cache_clear()
    with simulated_gpu():
        x = torch.ones(4, device=GPU)
        works = {"add": lambda: x + x, "scale": lambda: 2 * x}
        found = mocofast.benchmark(works, rounds=2, check=True)
    timing._larger_than_the_cache.cache_clear()
    assert [row["name"] for row in found] == list(works) and all(row["ms"] > 0 for row in found)


@pytest.mark.slow
def test_bands_and_groups_go_through_their_kernels_and_the_graph(tmp_path):
    lines = ["path,scene"]
    for number, tile in enumerate(np.random.default_rng(0).integers(4000, size=(48, 40, 40, 5))):
        np.save(tmp_path / f"{number}.npy", tile.astype(np.uint16))
        lines.append(f"{number}.npy,{number // 4}")
    (data := tmp_path / "tiles.csv").write_text("\n".join(lines))
    keys = {"data.channels": 5, "data.group_column": "scene", "data.backend": "memory"}
    keys |= {"train.stop_at_step": 2, "train.precision": "fp32", "optim.lr": 1e-4}
    mocofast.pretrain(tiny(data, tmp_path / "plain", keys))
    with simulated_gpu(), observe_launches((launches := []).append):
        kernels = {"train.kernels": "triton", "train.cuda_graph": True}
        mocofast.pretrain(tiny(data, tmp_path / "run", keys | kernels))
    modules = {each.kernel.fn.__module__.rpartition(".")[2] for each in launches}
    assert {"crop", "color", "info_nce"} <= modules
    assert {each.constants["RGB"] for each in launches if "RGB" in each.constants} == {False}
    assert losses(tmp_path / "run") == pytest.approx(losses(tmp_path / "plain"), rel=0.01)
