"""Each loader backend beside the paper's PIL pipeline, with v2's augmentation."""

import io
import os
import random
from collections.abc import Iterator
from contextlib import closing
from itertools import count, islice

import pytest
import torch
from PIL import Image, ImageFilter
from torchvision import transforms

from mocofast.bench.endless import endless_plans
from mocofast.bench.suites.meter import Case, Meter
from mocofast.data.backends.choice import why_unavailable
from mocofast.data.parallel.process_pool import map_in_processes
from mocofast.data.parallel.workers import available_cores
from mocofast.data.sampling.sampler import Plan
from mocofast.data.source import Source
from mocofast.data.transfer import upload
from mocofast.engine.config import Config
from mocofast.engine.distributed.ranks import Ranks
from mocofast.engine.inputs import make_loader

each_loader = pytest.mark.parametrize("backend", ["cpu", "dali", "nvjpeg", "paper"])


class PillowPipeline:
    """It stops at uint8, as ours does, which spares it the paper's float conversion."""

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


def _config(meter: Meter, backend: str, device: torch.device, batch: int) -> Config:
    if reason := why_unavailable(backend, device):
        pytest.skip(reason)
    chosen = "cpu" if backend == "paper" else backend
    batch = meter.size(batch, 32, 8)
    changes = {"data.backend": chosen, "train.batch_size": batch, "moco.bn_group_size": batch}
    return Config().override(changes)


def _contender(backend: str) -> str:
    return backend if backend == "paper" else f"ours, {backend}"


@pytest.fixture
def one_core() -> Iterator[None]:
    cores, threads = os.sched_getaffinity(0), torch.get_num_threads()
    os.sched_setaffinity(0, {min(cores)})
    torch.set_num_threads(1)
    yield
    os.sched_setaffinity(0, cores)
    torch.set_num_threads(threads)


@each_loader
@pytest.mark.usefixtures("one_core")
def bench_one_core(meter: Meter, images: Source, backend: str) -> None:
    """Confined to one core, images a second are images per CPU-second."""
    if meter.on_gpu:
        pytest.skip("on a GPU machine the cores do only a part of the work")
    config = _config(meter, backend, meter.device, 32)
    pillow = PillowPipeline(images, config.data.image_size)
    loader = pillow if backend == "paper" else make_loader(images, config.data, meter.runtime)
    plans = list(
        map(endless_plans(config, images, Ranks(meter.device)), range(meter.size(6, 6, 1)))
    )
    case = Case("loader", "one core", images=config.train.batch_size)
    meter.time(case, _contender(backend), lambda: [loader.load(p) for p in plans], len(plans))


@each_loader
def bench_all_cores(meter: Meter, images: Source, backend: str) -> None:
    config, cores = _config(meter, backend, meter.device, 256), available_cores()
    plan_of = endless_plans(config, images, Ranks(meter.device))
    if backend == "paper":
        pillow = PillowPipeline(images, config.data.image_size)
        loaded = map_in_processes(lambda step: pillow.load(plan_of(step)), count(), cores)
        stream = (upload(batch, meter.device) for batch in loaded)
    else:
        data = config.override({"data.workers": cores} if backend == "cpu" else {}).data
        loader = make_loader(images, data, meter.runtime)
        stream = (views.pixels for views in loader.stream(plan_of, count()))
    # Workers finish together, so a round takes one batch from each, or two.
    batches = cores * meter.size(gpu=1, cpu=2, quick=1)
    case = Case("loader", f"{cores} cores", images=config.train.batch_size)
    with closing(stream):
        meter.time(
            case, _contender(backend), lambda: sum(1 for _ in islice(stream, batches)), batches
        )
