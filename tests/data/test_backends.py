import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

from mocofast import Config, UsageError
from mocofast.data import memory_backend, self_check
from mocofast.data.choice import resolve
from mocofast.data.config import DataConfig
from mocofast.data.index import open_index
from mocofast.data.loader import Loader
from mocofast.data.memory_backend import MemoryBackend
from mocofast.data.sampler import Sampler
from tests.support import mean_error, picture
from tests.torchvision_views import SINGLE_OPERATIONS, crop, recolor, single_program

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    folder = tmp_path_factory.mktemp("photos")
    for seed in range(12):
        Image.fromarray(picture(seed, 20 + 15 * seed, 190 - 9 * seed)).save(folder / f"{seed}.jpg")
    return folder


def sampler(preset="v2", batch_size=12):
    return Sampler(count=12, batch_size=batch_size, augment=Config.preset(preset).augment)


def torchvision_views(index, plan, size=32):
    views = []
    for row, sample in enumerate(plan.ids):
        pixels = np.array(Image.open(index.path(sample)).convert("RGB"))
        (boxes,) = plan.crops.boxes(slice(row, row + 1), np.array([pixels.shape[:2]]))
        pairs = zip(boxes, plan.programs[row], strict=True)
        views.append([recolor(crop(pixels, box, size), program).numpy() for box, program in pairs])
    return np.array(views)


@pytest.mark.parametrize("preset", ["v1", "v2"])
def test_whole_recipe_matches_torchvision(open_loader, photos, preset):
    loader, plan = open_loader(photos), sampler(preset).plan(0)
    pixels = loader.load(plan).pixels
    assert pixels.shape == (12, 2, 32, 32, 3) and pixels.dtype == torch.uint8
    assert mean_error(pixels, torchvision_views(loader.backend.index, plan)) < 2


def test_each_operation_matches_torchvision(open_loader, photos):
    loader = open_loader(photos)
    for name in SINGLE_OPERATIONS:
        plan = replace(sampler().plan(0), programs=np.float32([[single_program(name)] * 2] * 12))
        wanted = torchvision_views(loader.backend.index, plan)
        assert mean_error(loader.load(plan).pixels, wanted) < 1, name


def test_workers_and_a_restart_change_nothing(open_loader, photos):
    plans = [sampler(batch_size=4).plan(step) for step in range(7)]
    one_by_one = [open_loader(photos).load(plan).pixels for plan in plans[3:]]
    streamed = [views.pixels for views in open_loader(photos, workers=2).stream(plans)]
    assert torch.equal(torch.stack(streamed[3:]), torch.stack(one_by_one))


@pytest.mark.parametrize("with_color", [False, True])
def test_dalis_gpu_graph_can_be_constructed(with_color):
    """Building it takes a driver. Constructing it checks each operator's placement."""
    pytest.importorskip("nvidia.dali")
    from mocofast.data.dali_pipeline import views_pipeline

    pipeline = views_pipeline(2, 224, True, with_color, batch_size=4, num_threads=1, device_id=None)
    assert b"mixed" in pipeline.serialize()


def test_a_dataset_too_large_for_memory_is_refused(photos, monkeypatch):
    monkeypatch.setattr(memory_backend, "memory_of", lambda device: 100_000)
    with pytest.raises(UsageError, match=r"would take about .* GB"):
        Loader(open_index(photos), DataConfig(backend="memory"), CPU)


def test_without_dali_auto_says_why_and_an_explicit_choice_fails(monkeypatch):
    monkeypatch.setitem(sys.modules, "nvidia.dali", None)
    config, notes = resolve(DataConfig(), torch.device("cuda"))
    assert (config.backend, config.color) == ("nvjpeg", "fused")
    assert "DALI does not import" in notes[0]
    with pytest.raises(UsageError, match=r"install mocofast\[dali"):
        resolve(DataConfig(backend="dali"), CPU)


def test_self_check_passes_a_sound_backend(open_loader, photos):
    assert self_check.find_fault(open_loader(photos), sampler().plan(0)) is None


def test_self_check_catches_swapped_channels(photos, monkeypatch):
    finish = MemoryBackend.finish
    monkeypatch.setattr(MemoryBackend, "finish", lambda *args: finish(*args).flip(-1))
    arguments = CPU, sampler().plan(0)
    with pytest.raises(UsageError, match="memory backend FAILED"):
        self_check.checked_loader(open_index(photos), DataConfig(backend="memory"), *arguments)

    for module in ("choice", "self_check"):
        monkeypatch.setattr(
            f"mocofast.data.{module}.backends_by_speed", lambda _: ["memory", "cpu"]
        )
    loader = self_check.checked_loader(open_index(photos), DataConfig(), *arguments)
    assert loader.config.backend == "cpu" and "FAILED" in loader.notes[0]
