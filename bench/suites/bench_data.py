"""Benchmarks of each data loader backend against the paper's PIL pipeline and lightly's loader.

All of them apply MoCo v2's augmentation.
"""

import io
import os
import random
from collections.abc import Generator, Iterator
from contextlib import closing
from itertools import count, islice
from pathlib import Path

import pytest
import torch
from PIL import ExifTags, Image, ImageFilter
from torchvision import transforms

from mocofast.bench.endless import endless_plans
from mocofast.bench.suites.lightly_baseline import lightly_batches
from mocofast.bench.suites.meter import Case, Meter, at_sizes
from mocofast.data.backends.choice import why_unavailable
from mocofast.data.cache.shared import SharedImages
from mocofast.data.index.cache import open_index
from mocofast.data.loader import Loader, Views
from mocofast.data.parallel.process_pool import map_in_processes
from mocofast.data.parallel.workers import available_cores, chunked
from mocofast.data.sampling.sampler import Plan, centre_crop_plan
from mocofast.data.source import Source
from mocofast.data.transfer import upload
from mocofast.engine.config import Config
from mocofast.engine.distributed.ranks import Ranks
from mocofast.engine.inputs import make_loader, open_loader, view_groups

_BASELINES = ("paper", "lightly")
_PHONE_SIZE, _PHONE_PHOTOGRAPHS, _QUARTER_TURN = (4000, 3000), 8, 6
# Plain `cpu` has no cache of decoded images, as for a dataset that does not fit in memory.
_FILLING, _CACHED = "cpu, filling its cache", "cpu, from its cache"
_ON_THE_HOST = "cpu", _FILLING, _CACHED


class PillowPipeline:
    """The baseline loader: MoCo v2's augmentation with Pillow and torchvision, as in the paper.

    It returns uint8 views, as our loader does, so it is spared the paper's conversion to float.
    """

    def __init__(self, source: Source, size: int) -> None:
        self._source = source
        self._view = transforms.Compose(
            [
                transforms.RandomResizedCrop(size, scale=(0.2, 1.0)),
                transforms.RandomApply([transforms.ColorJitter(0.4, 0.4, 0.4, 0.1)], p=0.8),
                transforms.RandomGrayscale(p=0.2),
                transforms.RandomApply([self._blur], p=0.5),
                transforms.RandomHorizontalFlip(),
                transforms.PILToTensor(),
            ]
        )

    @staticmethod
    def _blur(image: Image.Image) -> Image.Image:
        return image.filter(ImageFilter.GaussianBlur(random.uniform(0.1, 2.0)))

    def load(self, plan: Plan) -> torch.Tensor:
        images = (Image.open(io.BytesIO(self._source.read(i))).convert("RGB") for i in plan.ids)
        return torch.stack([self._view(image) for image in images for _ in range(2)])


def _config(meter: Meter, backend: str) -> Config:
    backend = backend.partition(",")[0]
    if reason := why_unavailable(backend, meter.device):
        pytest.skip(reason)
    keys = dict.fromkeys(["train.batch_size", "moco.bn_group_size"], meter.sizes["N"])
    keys["data.backend"] = "cpu" if backend in _BASELINES else backend
    return Config().override(keys | {"data.image_size": meter.sizes["H"], "data.oversampling": 1})


def _our_loader(meter: Meter, images: Source, config: Config, backend: str) -> Loader:
    """Return our loader for `backend`. For a warm-cache benchmark, fill its image cache first."""
    if backend not in (_FILLING, _CACHED, "memory"):
        return make_loader(images, config.data, meter.runtime, view_groups(config))
    loader = open_loader(images, config, meter.runtime)
    if loader.cache is None:
        pytest.skip(f"the cache holds {loader.cache_summary}")
    if backend != _FILLING:
        plans = (centre_crop_plan(ids, share=1, size=8) for ids in chunked(len(images), 64))
        for _ in loader.stream(lambda plan: plan, plans):
            pass
    return loader


def _contender(backend: str) -> str:
    return backend if backend in _BASELINES else f"ours, {backend}"


@pytest.fixture(scope="session")
def phone_photographs(images: Source, tmp_path_factory: pytest.TempPathFactory) -> Path:
    """Return a folder with some of the images enlarged to 12 megapixels, like phone photographs.

    Its subfolder `upright` has plain copies, and `rotated` has copies with an EXIF rotation.
    """
    folder, turned = tmp_path_factory.mktemp("phone"), Image.Exif()
    turned[ExifTags.Base.Orientation] = _QUARTER_TURN
    for number in range(_PHONE_PHOTOGRAPHS):
        data = images.read(number * len(images) // _PHONE_PHOTOGRAPHS)
        large = Image.open(io.BytesIO(data)).convert("RGB").resize(_PHONE_SIZE)
        for name, exif in ("upright", Image.Exif()), ("rotated", turned):
            (folder / name).mkdir(exist_ok=True)
            large.save(folder / name / f"{number}.jpg", quality=90, exif=exif)
    return folder


@pytest.fixture
def one_core() -> Iterator[None]:
    cores, threads = os.sched_getaffinity(0), torch.get_num_threads()
    os.sched_setaffinity(0, {min(cores)})
    torch.set_num_threads(1)
    yield
    os.sched_setaffinity(0, cores)
    torch.set_num_threads(threads)


@pytest.mark.parametrize("backend", [*_ON_THE_HOST, "dali", "nvjpeg", *_BASELINES])
@pytest.mark.usefixtures("one_core")
@at_sizes("N H", gpu=[(32, 224)], quick=[(8, 224)])
def bench_one_core(meter: Meter, images: Source, backend: str) -> None:
    _time_one_core(meter, images, backend, batches=meter.size(6, 6, 1), variant="one core")


@pytest.mark.parametrize("backend", [*_ON_THE_HOST, *_BASELINES])
@pytest.mark.parametrize("form", ["upright", "rotated"])
@pytest.mark.usefixtures("one_core")
@at_sizes("N H", gpu=[(_PHONE_PHOTOGRAPHS, 224)], quick=[(2, 224)])
def bench_one_core_12_megapixels(
    meter: Meter, phone_photographs: Path, backend: str, form: str
) -> None:
    images = open_index(phone_photographs / form)
    _time_one_core(meter, images, backend, batches=1, variant=f"one core, 12 Mpx, {form}")


def _first_epochs(loader: Loader, plans: Iterator[Plan], config: Config) -> Iterator[Views]:
    """Yield batches without end, with an empty image cache for each epoch, as in a first epoch."""
    source, cache = loader.source, loader.cache
    assert cache is not None
    while True:
        fresh = Loader(source, loader.settings, SharedImages.create(len(source), cache.capacity))
        yield from map(fresh.load, islice(plans, max(1, len(source) // config.train.batch_size)))


def _time_one_core(meter: Meter, images: Source, backend: str, batches: int, variant: str) -> None:
    """Time one loader with no workers, and record the result. It is skipped on a GPU machine.

    The caller confines the process to one core, so images per second are images per CPU-second.
    """
    if meter.on_gpu:
        pytest.skip("on a GPU machine the cores do only a part of the work")
    config = _config(meter, backend)
    plans = map(endless_plans(config, images, Ranks(meter.device)), count())
    stream: Iterator[object]
    if backend == "lightly":
        stream = lightly_batches(images, config, 0, meter.device)
    elif backend == "paper":
        stream = map(PillowPipeline(images, config.data.image_size).load, plans)
    elif backend == _FILLING:
        stream = _first_epochs(_our_loader(meter, images, config, backend), plans, config)
    else:
        stream = map(_our_loader(meter, images, config, backend).load, plans)
    case = Case("loader", variant, images=config.train.batch_size, variant=variant)
    meter.time(case, _contender(backend), lambda: sum(1 for _ in islice(stream, batches)), batches)


@pytest.mark.parametrize("backend", ["cpu", _CACHED, "memory", "dali", "nvjpeg", *_BASELINES])
@at_sizes("N H", gpu=[(256, 224)], cpu=[(32, 224)], quick=[(8, 224)])
def bench_all_cores(meter: Meter, images: Source, backend: str) -> None:
    config, cores = _config(meter, backend), available_cores()
    plan_of = endless_plans(config, images, Ranks(meter.device))
    stream: Generator[object, None, None]
    if backend == "lightly":
        stream = lightly_batches(images, config, cores, meter.device)
    elif backend == "paper":
        pillow = PillowPipeline(images, config.data.image_size)
        loaded = map_in_processes(lambda step: pillow.load(plan_of(step)), count(), cores)
        stream = (upload(batch, meter.device) for batch in loaded)
    else:
        config = config.override({} if backend in ("dali", "nvjpeg") else {"data.workers": cores})
        loader = _our_loader(meter, images, config, backend)
        stream = (views.pixels for views in loader.stream(plan_of, count()))
    # Workers tend to finish at the same time, so a round takes one or two batches from each.
    batches = cores * meter.size(gpu=1, cpu=2, quick=1)
    case = Case("loader", f"{cores} cores", images=config.train.batch_size)
    with closing(stream):
        meter.time(
            case, _contender(backend), lambda: sum(1 for _ in islice(stream, batches)), batches
        )
