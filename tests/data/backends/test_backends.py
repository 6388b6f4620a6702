import multiprocessing
import os
import sys
from contextlib import closing
from dataclasses import replace
from itertools import count, pairwise
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

from mocofast import Config, UsageError
from mocofast.data import self_check
from mocofast.data.backends import encoded as encoded_backend
from mocofast.data.backends.backend import Backend
from mocofast.data.backends.choice import DecoderSettings, choose_loader
from mocofast.data.config import AugmentConfig, DataConfig
from mocofast.data.index.cache import open_index
from mocofast.data.loader import Loader
from mocofast.data.parallel.shared_ring import SharedRing
from mocofast.data.sampling.sampler import Sampler
from mocofast.data.sampling.views import ViewGroup
from tests.support import mean_error, picture, two_views, wait_until
from tests.torchvision_views import SINGLE_OPERATIONS, crop, recolor, single_program

CPU = torch.device("cpu")
PLAIN = AugmentConfig(jitter_p=0, grey_p=0, blur_p=0, min_area=0.9)
GROUPS = (
    ViewGroup(name="query", count=2, size=32, recipe=AugmentConfig(interpolation="bicubic")),
    ViewGroup(name="key", count=1, size=40, recipe=PLAIN),
    ViewGroup(name="small", count=3, size=18, recipe=AugmentConfig(min_area=0.05), max_area=0.14),
)


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    folder = tmp_path_factory.mktemp("photos")
    for seed in range(12):
        Image.fromarray(picture(seed, 20 + 15 * seed, 190 - 9 * seed)).save(folder / f"{seed}.jpg")
    return folder


def sampler(preset="v2", batch_size=12):
    return Sampler(count=12, batch_size=batch_size, groups=two_views(Config.preset(preset).augment))


def torchvision_views(index, plan, size=32, bicubic=False):
    views = []
    for row, sample in enumerate(plan.ids):
        pixels = np.array(Image.open(index.path(sample)).convert("RGB"))
        (boxes,) = plan.crops.boxes(slice(row, row + 1), np.array([pixels.shape[:2]]))
        pairs = zip(boxes, plan.programs[row], strict=True)
        views.append(
            [recolor(crop(pixels, box, size, bicubic), program).numpy() for box, program in pairs]
        )
    return np.array(views)


@pytest.mark.parametrize("preset", ["v1", "v2", "v3"])
def test_whole_recipe_matches_torchvision(open_loader, photos, preset):
    loader, plan = open_loader(photos), sampler(preset).plan(0)
    pixels = loader.load(plan).pixels
    assert pixels.shape == (12, 2, 32, 32, 3) and pixels.dtype == torch.uint8
    assert mean_error(pixels, torchvision_views(loader.source, plan)) < 2


@pytest.mark.parametrize("kind", ["jpg", "png"])
def test_each_group_has_its_own_count_size_and_recipe(open_loader, photos, tmp_path, kind):
    for file in photos.iterdir():
        Image.open(file).save(tmp_path / f"{file.stem}.{kind}")
    loader, plan = open_loader(tmp_path), Sampler(count=12, batch_size=12, groups=GROUPS).plan(0)
    found = loader.load(plan).groups
    shapes = {name: views.shape[1:3] for name, views in found.items()}
    assert shapes == {"query": (2, 32), "key": (1, 40), "small": (3, 18)}
    for group, first in zip(GROUPS, (0, 2, 3), strict=True):
        wanted = torchvision_views(loader.source, plan, group.size, group.name == "query")
        assert mean_error(found[group.name], wanted[:, first : first + group.count]) < 2
    boxes = plan.crops.boxes(slice(None), np.full((12, 2), 1000))
    areas = boxes[..., 2] * boxes[..., 3] / 1e6
    assert areas[:, 2].min() > 0.89 and 0.049 < areas[:, 3:].min() < areas[:, 3:].max() < 0.141
    assert not plan.changes_color(slice(2, 3)) and plan.changes_color(slice(3, 6))


def test_a_backend_resizes_bicubically_if_asked(open_loader, photos):
    groups = two_views(replace(PLAIN, interpolation="bicubic"))
    loader, plan = open_loader(photos), Sampler(count=12, batch_size=12, groups=groups).plan(0)
    cubic, linear = (torchvision_views(loader.source, plan, bicubic=b) for b in (True, False))
    pixels = loader.load(plan).pixels
    assert mean_error(pixels, cubic) < mean_error(pixels, linear) / 2


def test_an_image_is_decoded_once_for_all_its_groups(photos, monkeypatch):
    decoded, decode = [], Backend.decode
    monkeypatch.setattr(Backend, "decode", lambda *args: decoded.append(1) or decode(*args))
    loader = Loader(open_index(photos), choose_loader(DataConfig(backend="cpu"), CPU))
    loader.load(Sampler(count=12, batch_size=12, groups=GROUPS).plan(0))
    assert len(decoded) == 12


def test_each_operation_matches_torchvision(open_loader, photos):
    loader = open_loader(photos)
    for name in SINGLE_OPERATIONS:
        plan = replace(sampler().plan(0), programs=np.float32([[single_program(name)] * 2] * 12))
        wanted = torchvision_views(loader.source, plan)
        assert mean_error(loader.load(plan).pixels, wanted) < 1, name


def test_a_vertical_flip_reaches_the_views(open_loader, photos):
    loader, upright = open_loader(photos), sampler()
    flipped = replace(upright, groups=two_views(AugmentConfig(vflip_p=1)))
    first, second = (loader.load(each.plan(0)).pixels for each in (upright, flipped))
    assert torch.equal(first.flip(2), second)


def test_workers_and_a_restart_change_nothing(open_loader, photos):
    plan_of = sampler(batch_size=4).plan
    one_by_one = [open_loader(photos).load(plan_of(step)).pixels for step in range(3, 7)]
    streamed = [views.pixels for views in open_loader(photos, workers=2).stream(plan_of, range(7))]
    assert torch.equal(torch.stack(streamed[3:]), torch.stack(one_by_one))


@pytest.mark.parametrize("open_loader", ["dali"], indirect=True)
@pytest.mark.parametrize("kind", ["jpg", "png"])
def test_each_decoder_setting_gives_torchvisions_views(open_loader, photos, tmp_path, kind):
    for file in photos.iterdir():
        Image.open(file).save(tmp_path / f"{file.stem}.{kind}")
    default, plan = open_loader(tmp_path), sampler().plan(0)
    wanted = torchvision_views(default.source, plan)
    for decoder in (
        DecoderSettings(only_the_crops=True),
        DecoderSettings(hardware_share=0.12, threads=1),
    ):
        prepared = default.backend.prepare(plan)
        views = Loader(default.source, replace(default.settings, decoder=decoder)).finish(prepared)
        assert prepared.decoder_error is None and mean_error(views.pixels, wanted) < 2


@pytest.mark.parametrize("only_the_crops", [False, True])
def test_dalis_gpu_graph_can_be_constructed(only_the_crops):
    """Building it takes a driver. Constructing it checks each operator's placement."""
    pytest.importorskip("nvidia.dali")
    from mocofast.data.backends.dali_pipeline import views_pipeline

    decoder = DecoderSettings(only_the_crops=only_the_crops)
    options = {"batch_size": 4, "num_threads": 1, "device_id": None}
    graph = views_pipeline(GROUPS, True, decoder, **options).serialize()
    assert b"mixed" in graph and (b"ImageSlice" in graph) == decoder.only_the_crops


def test_without_dali_auto_says_why_and_an_explicit_choice_fails(monkeypatch):
    monkeypatch.setitem(sys.modules, "nvidia.dali", None)
    settings = choose_loader(DataConfig(), torch.device("cuda"))
    assert (settings.backend, settings.color) == ("nvjpeg", "fused")
    assert "DALI does not import" in settings.notes[0]
    with pytest.raises(UsageError, match=r"install mocofast\[dali"):
        choose_loader(DataConfig(backend="dali"), CPU)


def test_self_check_passes_a_sound_backend(open_loader, photos):
    assert self_check.find_fault(open_loader(photos), GROUPS) is None


def test_the_workers_plan_their_own_steps(open_loader, photos):
    def plan_of(step):
        assert os.getpid() != trainer
        return sampler().plan(step)

    trainer = os.getpid()
    assert len(list(open_loader(photos, workers=1).stream(plan_of, range(2)))) == 2


def test_an_old_dali_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "nvidia.dali", SimpleNamespace(__version__="2.1.0"))
    with pytest.raises(UsageError, match=r"DALI 2\.1\.0 is older than 2\.2"):
        choose_loader(DataConfig(backend="dali"), CPU)


decodes_batches = pytest.mark.parametrize("open_loader", ["nvjpeg", "dali"], indirect=True)


def intercept_decoder(loader, before):
    decode = loader.backend.decode_views
    loader.backend.decode_views = lambda batch: before(batch) or decode(batch)


@decodes_batches
@pytest.mark.parametrize("limit", [1, 100_000])
def test_large_images_are_decoded_a_few_at_a_time(open_loader, photos, monkeypatch, limit):
    loader, plan, parts = open_loader(photos), sampler().plan(0), []
    at_once = loader.load(plan).pixels
    monkeypatch.setattr(encoded_backend, "MOST_DECODED_BYTES", limit)
    intercept_decoder(loader, lambda batch: parts.append(3 * batch.sizes.prod(1)))
    assert torch.equal(loader.load(plan).pixels, at_once)
    assert all(part.sum() <= limit or len(part) == 1 for part in parts)
    assert all(part.sum() + following[0] > limit for part, following in pairwise(parts))


def fail_on_jpegs(loader, error):
    def fail(batch):
        if batch.is_jpeg.any():
            raise error

    intercept_decoder(loader, fail)


@decodes_batches
@pytest.mark.parametrize(
    "error",
    [torch.OutOfMemoryError("CUDA out of memory"), RuntimeError("Can't allocate 9 bytes")],
    ids=str,
)
def test_a_decoder_that_is_out_of_memory_is_not_repaired(open_loader, photos, error):
    loader = open_loader(photos)
    fail_on_jpegs(loader, error)
    with pytest.raises(torch.OutOfMemoryError):
        loader.load(sampler().plan(0))


@decodes_batches
def test_repeated_repairs_are_reported_once(open_loader, photos, caplog):
    loader, reports = open_loader(photos), []
    fail_on_jpegs(loader, RuntimeError("the driver is too old"))
    for step in range(5):
        loader.load(sampler().plan(step))
        reports.append(len(caplog.messages))
    assert reports == [0, 0, 1, 1, 1] and "the driver is too old" in caplog.text


@decodes_batches
def test_self_check_is_not_fooled_by_a_repair(open_loader, photos):
    loader = open_loader(photos)
    fail_on_jpegs(loader, RuntimeError("the driver is too old"))
    assert "cannot decode sound files" in self_check.find_fault(loader, GROUPS)


@decodes_batches
def test_self_check_sees_a_fault_in_the_images_that_pillow_decoded(open_loader, photos):
    loader = open_loader(photos)
    decode = loader.backend.decode_views

    def darken_them(batch):
        groups, rows = decode(batch), torch.from_numpy(~batch.is_jpeg)
        groups[-1][rows] = (0.9 * groups[-1][rows]).byte()
        return groups

    loader.backend.decode_views = darken_them
    assert "average pixel is off by" in self_check.find_fault(loader, GROUPS)


@pytest.mark.parametrize("open_loader", ["nvjpeg"], indirect=True)
def test_no_batch_is_overwritten_before_a_thread_has_decoded_it(open_loader, photos, monkeypatch):
    """Each batch is looked at as late as the threads allow, with the worker as far ahead."""
    loader = open_loader(photos, workers=1)
    plan_of, written, write = (
        sampler(batch_size=3).plan,
        multiprocessing.Value("i"),
        SharedRing.write,
    )

    def write_and_count(ring, number, data):
        write(ring, number, data)
        written.value = number

    monkeypatch.setattr(SharedRing, "write", write_and_count)
    with closing(loader._prepare_ahead(plan_of, count())) as stream:
        taken = []
        for step in range(12):
            taken.append(next(stream))
            wait_until(lambda step=step: written.value == step + 2)
            oldest = max(0, step - 2)
            wanted = loader.backend.prepare(plan_of(oldest)).payload.data
            assert np.array_equal(taken[oldest].payload.data, wanted)
