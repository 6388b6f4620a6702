"""The user's own augmentation beside a GPU, on the simulated device. Any race fails the test."""

import json
import os
import threading
from contextlib import closing

import pytest
import torch

import mocofast
from mocofast.base.own_code import trusting
from mocofast.data.backends.choice import choose_loader, why_unavailable
from mocofast.data.config import AugmentConfig, DataConfig
from mocofast.data.index.cache import open_index
from mocofast.data.loader import Loader
from mocofast.data.sampling.sampler import Sampler
from tests.engine.test_own_transform import distort
from tests.simulated_gpu.device import simulated_gpu
from tests.simulated_gpu.modes import GPU
from tests.support import assert_same_tensors, newest, tiny, two_views

SMALL = {"train.batch_size": 4, "moco.bn_group_size": 2, "data.image_size": 16}
SMALL |= {"train.kernels": "torch", "train.cuda_graph": True}


@pytest.mark.slow
def test_the_workers_make_the_views_from_the_cache_and_a_resume_is_exact(
    images, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr("mocofast.engine.training.cuda_graph._WARM_UP_CALLS", 1)
    for name, stop, workers in ("whole", 3, 0), ("parts", 1, 1), ("parts", 3, 2):
        keys = SMALL | {"train.stop_at_step": stop, "data.workers": workers}
        with simulated_gpu():
            mocofast.pretrain(tiny(images, tmp_path / name, keys), transform=distort)
    assert_same_tensors(*(newest(tmp_path / name)["tensors"] for name in ("whole", "parts")))
    assert json.loads((tmp_path / "parts/loader.json").read_text())["backend"] == "cpu"
    output = capsys.readouterr().err
    assert "colour in the workers" in output and "kept in the node's memory:" in output


@pytest.mark.parametrize("backend", ["auto", "memory", "dali", "nvjpeg"])
def test_no_loader_thread_calls_it_and_its_views_may_be_used_with_no_wait(images, backend):
    if reason := why_unavailable(backend, GPU):
        pytest.skip(reason)

    def paint_with_place(view):
        assert threading.current_thread() is threading.main_thread()
        return torch.full_like(view, 1 if os.getpid() == trainer else 2)

    trainer, in_workers = os.getpid(), backend in ("auto", "memory")
    with trusting(None, paint_with_place) as name, simulated_gpu():
        sampler = Sampler(count=100, batch_size=2, groups=two_views(AugmentConfig(transform=name)))
        settings = choose_loader(DataConfig(backend=backend, workers=1), GPU, has_transform=True)
        loader, side = Loader(open_index(images), settings), torch.cuda.Stream()
        with closing(loader.stream(sampler.plan, range(4))) as stream:
            for views in stream:
                with torch.cuda.stream(side):
                    assert views.pixels.is_cuda
                    assert views.pixels.float().mean().item() == (2 if in_workers else 1)
    assert any("training process" in note for note in settings.notes) != in_workers
