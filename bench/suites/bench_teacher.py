"""Benchmark of the teacher's pass, from image files to stored features, against plain loops.

The plain loops run the model of the transformers library. The teacher has the architecture of
`facebook/dinov2-small`. Its weights are random, which does not affect the time.
"""

import io
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pytest
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader
from torchvision.transforms import v2

from mocofast.base.errors import UsageError
from mocofast.bench.suites.meter import Case, Meter, at_sizes
from mocofast.bench.sweep import precision_of
from mocofast.bench.timing import Work, seconds_per_call
from mocofast.data.backends.choice import choose_loader
from mocofast.data.dataset import DatasetSource
from mocofast.data.source import Source
from mocofast.engine.config import Config
from mocofast.engine.distributed.ranks import Ranks
from mocofast.engine.models.transformers_model import library
from mocofast.engine.runtime.plan import loader_runtime
from mocofast.engine.teacher.loading import forget_teacher, with_sizes_of_teacher
from mocofast.engine.teacher.target_file import TargetFile
from mocofast.engine.teacher.teacher_pass import TeacherPass
from mocofast.engine.weights.transformers_folder import quiet_transformers

_DINOV2_SMALL = {"hidden_size": 384, "num_attention_heads": 6, "patch_size": 14, "image_size": 518}
_PLAIN_BATCH, _ROUNDS = 64, 3


def our_pass(config: Config, files: list[bytes], ranks: Ranks, path: Path) -> Callable[[], Tensor]:
    source = DatasetSource(files, config.data)
    teacher_pass = TeacherPass(source, config, loader_runtime(config, ranks), lambda: False)

    def work() -> Tensor:
        file = TargetFile.create(path, len(files), np.zeros(config.moco.dim, np.float32))
        teacher_pass.fill(file, np.arange(len(files)))
        return torch.from_numpy(file.features(np.arange(len(files))))

    return work


def plain_pass(
    config: Config, files: list[bytes], meter: Meter, batch_size: int, in_16_bits: bool
) -> Callable[[], Tensor]:
    """Return a function that computes the teacher's features of `files` in a baseline loop.

    It is the loop that one would write from the model card, with a `DataLoader` and worker
    processes.
    """
    size, device = config.model.teacher_size, meter.device
    with quiet_transformers():
        model = library().AutoModel.from_pretrained(config.model.teacher).to(device).eval()
    to_input = v2.Compose(
        [
            # Cropping after the resize would shift the square by up to half of an output pixel.
            lambda image: v2.functional.center_crop(image, min(image.size)),
            v2.Resize(size, v2.InterpolationMode.BICUBIC),
            v2.ToImage(),
            v2.ToDtype(torch.float32, scale=True),
            v2.Normalize(*config.normalisation),
        ]
    )

    def collate(batch: list[bytes]) -> Tensor:
        return torch.stack([to_input(Image.open(io.BytesIO(f)).convert("RGB")) for f in batch])

    dataset: Any = files
    workers = choose_loader(config.data, torch.device("cpu")).workers
    options: dict[str, Any] = {"num_workers": workers, "pin_memory": meter.on_gpu}
    loader = DataLoader(dataset, batch_size, collate_fn=collate, **options)
    autocast = (
        meter.runtime.autocast if in_16_bits else partial(torch.autocast, "cpu", enabled=False)
    )

    @torch.inference_mode()
    def work() -> Tensor:
        with autocast():
            batches = [model(each.to(device, non_blocking=True)).pooler_output for each in loader]
        return torch.cat(batches).float().cpu()

    return work


@pytest.fixture
def teacher(meter: Meter, tmp_path: Path) -> Iterator[Path]:
    try:
        transformers = library()
    except UsageError:
        pytest.skip("it needs transformers")
    shape = _DINOV2_SMALL | {"num_hidden_layers": meter.size(gpu=12, cpu=12, quick=1)}
    with quiet_transformers():
        transformers.Dinov2Model(transformers.Dinov2Config(**shape)).save_pretrained(tmp_path)
    yield tmp_path
    forget_teacher()


@at_sizes("N H dtype", gpu=[(8192, 224)], cpu=[(64, 224), (128, 112)], quick=[(8, 28)])
def bench_teacher(meter: Meter, teacher: Path, images: Source) -> None:
    """Time our teacher's pass against a plain and a tuned loop, after checking that they agree.

    The three take turns, since a machine's speed can drift by more than they differ.
    """
    count, size = meter.sizes["N"], meter.sizes["H"]
    keys = {"model.teacher": teacher, "model.teacher_size": size}
    keys["train.precision"] = precision_of(meter.sizes)
    config = with_sizes_of_teacher(Config.preset("distill").override(keys))
    files = [images.read(sample % len(images)) for sample in range(count)]
    tuned_batch = meter.size(gpu=256, cpu=8, quick=8)
    contenders = {
        "ours": our_pass(config, files, Ranks(meter.device), teacher / "targets.npy"),
        "plain loop": plain_pass(config, files, meter, _PLAIN_BATCH, in_16_bits=False),
        "tuned loop": plain_pass(config, files, meter, tuned_batch, in_16_bits=True),
    }
    ours, *theirs = (work() for work in contenders.values())  # This is also the warm-up.
    for features in theirs:
        assert torch.cosine_similarity(ours, features).min() > 0.99
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    work: Work
    for _ in range(_ROUNDS):
        for name, work in contenders.items():
            seconds[name].append(seconds_per_call(work, 1, warm_up=0))
    case = Case("teacher", f"dinov2-small {size} px, {count} files", images=count)
    for name, rounds in seconds.items():
        meter.record(case, name, rounds)
