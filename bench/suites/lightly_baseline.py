"""A MoCo v2 baseline built from the lightly library, set up to be as fast as lightly allows.

Its benchmarks are skipped unless lightly is installed.
"""

import io
from collections.abc import Callable, Generator
from copy import deepcopy
from typing import Any

import pytest
import torch
import torchvision
from PIL import Image
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, RandomSampler

from mocofast.data.source import Source
from mocofast.engine.config import Config
from mocofast.engine.runtime.plan import Runtime


def _lightly(module: str) -> Any:
    return pytest.importorskip(f"lightly.{module}", reason="`make bench-lightly` installs lightly")


class _Pairs(Dataset[list[Tensor]]):
    """A dataset that returns two views of each image, made by lightly's MoCo v2 transform.

    It leaves the normalisation to the device, and ignores the EXIF orientation.
    """

    def __init__(self, source: Source, size: int) -> None:
        self._source = source
        self._views = _lightly("transforms").MoCoV2Transform(input_size=size, normalize=None)

    def __len__(self) -> int:
        return len(self._source)

    def __getitem__(self, sample: int) -> list[Tensor]:
        return list(self._views(Image.open(io.BytesIO(self._source.read(sample))).convert("RGB")))


def lightly_batches(
    source: Source, config: Config, workers: int, device: torch.device
) -> Generator[list[Tensor], None, None]:
    """Return an endless stream of batches from lightly's transform, as two views on `device`.

    Sampling is with replacement, so that the baseline loses no time in starting new epochs.
    """
    pairs = _Pairs(source, config.data.image_size)
    loader = DataLoader(
        pairs,
        config.train.batch_size,
        sampler=RandomSampler(pairs, replacement=True, num_samples=10**12),
        num_workers=workers,
        pin_memory=device.type == "cuda",
    )
    return ([view.to(device, non_blocking=True) for view in views] for views in loader)


class LightlyStep:
    """A MoCo v2 training step built from lightly's head, loss and momentum update.

    It uses channels-last, autocast and fused SGD. BatchNorm spans the whole batch, so the keys are
    not shuffled.
    """

    def __init__(self, config: Config, runtime: Runtime, compile: Callable[[Any], Any]) -> None:
        self._moco, self._runtime, device = config.moco, runtime, runtime.device
        self._follow = _lightly("models.utils").update_momentum
        backbone = torchvision.models.get_model(config.model.arch)
        width, backbone.fc = backbone.fc.in_features, nn.Identity()
        head = _lightly("models.modules").MoCoProjectionHead(width, width, self._moco.dim)
        self._query = nn.Sequential(backbone, head).to(device).to(memory_format=torch.channels_last)
        self._key = deepcopy(self._query).requires_grad_(False)
        self._encoders = compile(self._query), compile(self._key)
        bank = self._moco.queue_size, self._moco.dim
        self._loss = _lightly("loss").NTXentLoss(self._moco.temperature, bank).to(device)
        optim = config.optim
        self._optimizer = torch.optim.SGD(
            self._query.parameters(),
            optim.lr,
            optim.momentum,
            weight_decay=optim.weight_decay,
            fused=True,
        )
        self._mean, self._std = torch.tensor(config.normalisation, device=device)[..., None, None]

    def __call__(self, views: list[Tensor]) -> None:
        x_q, x_k = (
            view.sub_(self._mean).div_(self._std).contiguous(memory_format=torch.channels_last)
            for view in views
        )
        self._follow(self._query, self._key, self._moco.momentum)
        with self._runtime.autocast():
            k = self._encoders[1](x_k)
            loss = self._loss(self._encoders[0](x_q), k)
        loss.backward()
        self._optimizer.step()
        self._optimizer.zero_grad()
