"""Views that are cut from a reduced image, with and without a cache."""

import os
import signal
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

from mocofast.data.backends import backend as backend_module
from mocofast.data.backends.choice import choose_loader
from mocofast.data.cache import shared
from mocofast.data.cache.shared import SharedImages
from mocofast.data.config import AugmentConfig, DataConfig
from mocofast.data.index.cache import open_index
from mocofast.data.loader import Loader
from mocofast.data.sampling.resolution import Resolution
from mocofast.data.sampling.sampler import Sampler
from tests.support import mean_error, picture, two_views
from tests.torchvision_views import crop

CPU = torch.device("cpu")
PLAIN = two_views(AugmentConfig(jitter_p=0, grey_p=0, blur_p=0), size=16)
SAMPLER = Sampler(count=12, batch_size=4, groups=two_views(size=16))


def loader_of(folder, capacity=None, groups=SAMPLER.groups, **keys):
    settings = choose_loader(DataConfig(**{"workers": 0} | keys), CPU)
    source = open_index(folder)
    cache = None if capacity is None else SharedImages.create(len(source), capacity)
    return Loader(source, replace(settings, resolution=Resolution(groups, 1)), cache)


def two_epochs(loader):
    return torch.stack([views.pixels for views in loader.stream(SAMPLER.plan, range(6))])


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    """JPEGs and PNGs that are reduced by 1 to 8, and one damaged file."""
    folder = tmp_path_factory.mktemp("photos")
    for seed in range(11):
        image = Image.fromarray(picture(seed, 31 + 40 * seed, 45 + 37 * seed))
        image.save(folder / f"{seed}.{'jpg' if seed % 3 else 'png'}")
    (folder / "11.jpg").write_bytes((folder / "10.jpg").read_bytes()[:2000])
    return folder


def test_no_crop_of_a_reduced_image_is_enlarged_and_a_further_halving_would_enlarge_some():
    rng = np.random.default_rng(0)
    groups = two_views(AugmentConfig(min_area=0.08), size=64)
    crops = Sampler(count=4000, batch_size=4000, groups=groups).plan(0).crops
    for size in [*rng.integers(300, 5000, (20, 2)), (200, 9000)]:
        factor = Resolution(groups, 1).factor(*size)

        def shortest_side(factor, size=size):
            sizes = np.tile(np.array(size) // factor, (4000, 1))
            return crops.boxes(slice(None), sizes)[..., 2:4].min()

        assert shortest_side(factor) >= 63  # The crop's sides are rounded.
        if max(size) < 2 * min(size):  # Otherwise the smallest crops are too rare to be drawn.
            assert shortest_side(2 * factor) < 1.05 * 64


@pytest.mark.parametrize(
    ("suffix", "orientation"), [*(("jpg", n) for n in range(1, 9)), ("png", 1), ("png", 6)]
)
def test_the_views_are_torchvisions_of_the_whole_picture(tmp_path, suffix, orientation):
    """The sides are one past a whole block, and the stripes show any shift."""
    y, x = np.mgrid[:721, :881]
    pixels = picture(0, 721, 881) // 2 + (64 + 30 * (np.sin(x / 19) + np.sin(y / 19)))[..., None]
    (exif := Image.Exif())[0x0112] = orientation
    Image.fromarray(pixels.astype(np.uint8)).save(tmp_path / f"0.{suffix}", exif=exif, quality=90)
    whole = np.array(ImageOps.exif_transpose(Image.open(tmp_path / f"0.{suffix}")))
    for size, factor in (18, 16), (36, 8), (100, 2):
        groups = (replace(PLAIN[0], size=size),)
        loader = loader_of(tmp_path, 1 << 20, groups)
        plan = Sampler(count=1, batch_size=1, groups=groups).plan(0)
        views = loader.load(plan).pixels[0]
        reduced_size = np.array([whole.shape[:2]]) // factor
        assert loader.cache.bytes_used == 3 * reduced_size.prod()
        boxes = plan.crops.boxes(slice(None), reduced_size)[0] * [factor, factor, factor, factor, 1]
        assert mean_error(views, [crop(whole, box, size) for box in boxes]) < 2


def test_each_band_is_the_mean_of_its_blocks(tmp_path):
    bands = np.random.default_rng(0).integers(256, size=(91, 103, 5), dtype=np.uint8)
    np.save(tmp_path / "0.npy", bands)
    backend = loader_of(tmp_path, channels=5).backend
    wanted = bands[:90, :102].reshape(45, 2, 51, 2, 5).mean((1, 3))
    assert np.abs(backend.reduced_picture(backend.source.read(0)) - wanted).max() <= 0.5


def test_every_backend_cuts_the_same_crops(open_loader, photos):
    groups = (replace(PLAIN[0], size=32),)
    plan, other = Sampler(count=12, batch_size=12, groups=groups).plan(0), open_loader(photos)
    settings = replace(other.settings, resolution=Resolution(groups, 1))
    found = Loader(other.source, settings, other.cache).load(plan).pixels
    assert mean_error(found, loader_of(photos, groups=groups).load(plan).pixels) < 1


@pytest.mark.parametrize("backend", ["cpu", "memory"])
@pytest.mark.parametrize(("capacity", "workers"), [(0, 0), (40_000, 0), (40_000, 2), (1 << 20, 2)])
def test_a_cache_of_any_size_changes_no_bit(photos, backend, capacity, workers):
    loader = loader_of(photos, capacity, backend=backend, workers=workers)
    assert torch.equal(two_epochs(loader), two_epochs(loader_of(photos)))
    assert capacity / 100 <= loader.cache.bytes_used <= capacity
    assert loader.cache.is_closed == (capacity < 1 << 20)


@pytest.mark.parametrize("backend", ["cpu", "memory"])
def test_what_workers_decoded_outlasts_them_and_is_not_read_again(tmp_path, monkeypatch, backend):
    for seed in range(12):
        Image.fromarray(picture(seed, 200, 300)).save(tmp_path / f"{seed}.jpg")
    loader = loader_of(tmp_path, 1 << 20, backend=backend, workers=2)
    wanted = two_epochs(loader_of(tmp_path))
    assert next(loader.stream(SAMPLER.plan, range(1))).pixels.equal(wanted[0])
    assert (loader.cache.find(np.arange(12))[:, 1] > 0).sum() == 4  # No whole pass comes first.
    list(loader.stream(SAMPLER.plan, range(1, 3)))
    monkeypatch.setattr(backend_module, "read_picture", None)
    monkeypatch.setattr(type(loader.source), "read", None)
    assert torch.equal(two_epochs(loader), wanted)


def test_a_damaged_file_is_reported_in_every_epoch(photos):
    batches = list(loader_of(photos, 1 << 20).stream(SAMPLER.plan, range(6)))
    for epoch in batches[:3], batches[3:]:
        assert [each.path for views in epoch for each in views.unusable] == [f"{photos}/11.jpg"]


@pytest.mark.parametrize("moment", ["os.pwrite", "is_memory_short"], ids=["copying", "locked"])
def test_a_worker_that_is_killed_while_it_adds_an_image_leaves_the_cache_sound(
    photos, tmp_path, monkeypatch, moment
):
    def die_once(*arguments):
        if not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return real(*arguments)

    wanted, real = two_epochs(loader_of(photos)), eval(moment, vars(shared))
    monkeypatch.setattr(f"mocofast.data.cache.shared.{moment}", die_once)
    assert torch.equal(two_epochs(loader_of(photos, 1 << 20, workers=2)), wanted)
    assert (tmp_path / "died").exists()


def test_the_cache_stops_growing_when_memory_runs_short(photos, monkeypatch, caplog):
    loader = loader_of(photos, 1 << 20)
    monkeypatch.setattr(shared, "_BYTES_BETWEEN_CHECKS", 1)
    monkeypatch.setattr(shared, "is_memory_short", lambda: loader.cache.bytes_used > 20_000)
    with caplog.at_level("INFO", "mocofast"):
        assert torch.equal(two_epochs(loader), two_epochs(loader_of(photos)))
    assert 20_000 < loader.cache.bytes_used < 45_000 and caplog.text.count("no room") == 1


def test_an_address_leads_only_to_its_own_cache():
    first, second = SharedImages.create(2, 100), SharedImages.create(2, 100)
    first.add(1, np.full((2, 3, 1), 7, np.uint8))
    joined = SharedImages.open(first.address)
    assert joined.find(np.arange(2)).tolist() == [[0, 0, 0], [0, 2, 3]] and joined.pixels[5] == 7
    with pytest.raises(OSError, match="another file"):
        SharedImages.open(first.address._replace(path=second.address.path))
