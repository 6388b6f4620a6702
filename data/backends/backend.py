"""What every backend does: turn a plan into cropped, resized and flipped views, in two stages."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Generic, TypeVar

import numpy as np
import torch
from torch import Tensor

from mocofast.data.backends.choice import LoaderSettings
from mocofast.data.decode import Pixels, decode
from mocofast.data.images.errors import UnusableImage
from mocofast.data.randomness import Ints
from mocofast.data.sampling.sampler import Plan
from mocofast.data.sampling.views import ViewGroup, with_places
from mocofast.data.source import Source
from mocofast.data.unusable import Unusable
from mocofast.kernels.crop import crop_and_resize

Payload = TypeVar("Payload")


@dataclass
class Prepared(Generic[Payload]):
    """What the host's stage hands to the device's."""

    plan: Plan
    payload: Payload
    unusable: list[Unusable] = field(default_factory=list)
    decoder_error: str | None = None  # Why `finish` had to decode the batch again, with Pillow.


class Backend(ABC, Generic[Payload]):
    def __init__(self, source: Source, settings: LoaderSettings) -> None:
        self.source, self.settings, self.device = source, settings, settings.device

    @abstractmethod
    def prepare(self, plan: Plan) -> Prepared[Payload]:
        """The host's part. It runs in a worker process, so it must not touch the GPU."""

    @abstractmethod
    def finish(self, prepared: Prepared[Payload]) -> list[Tensor]:
        """The device's part, in a background thread.

        For each group of views, uint8 `[images, views, size, size, channels]`.
        """

    def decode(self, data: bytes | UnusableImage) -> Pixels:
        if isinstance(data, UnusableImage):
            raise data
        settings = self.settings
        return decode(data, settings.max_pixels, settings.value_range, settings.channels)

    def picture(self, sample: int) -> Pixels:
        return self.decode(*self.source.wait_for([sample]))

    def crop_on_host(self, picture: Pixels, plan: Plan, row: int) -> list[Tensor]:
        """Each group's views `[views, size, size, channels]` of the plan's image number `row`."""
        sizes, channels = np.array([picture.shape[:2]]), picture.shape[2]
        boxes = plan.crops.boxes(slice(row, row + 1), sizes)
        windows = crop_windows(boxes, np.zeros(1, np.int64), interleaved_strides(sizes, channels))
        pixels = torch.from_numpy(picture).flatten()
        groups = crop_groups(pixels, torch.from_numpy(windows), plan.groups, False, channels)
        return [views[0] for views in groups]


def crop_groups(
    pixels: Tensor, windows: Tensor, groups: Sequence[ViewGroup], in_triton: bool, channels: int = 3
) -> list[Tensor]:
    """From the `crop_windows` to each group's `[images, views, size, size, channels]`."""
    results = []
    for group, place in with_places(groups):
        own = windows[:, place].flatten(0, 1)
        views = crop_and_resize(pixels, own, group.size, in_triton, group.is_bicubic, channels)
        results.append(views.view(len(windows), group.count, *views.shape[1:]))
    return results


def interleaved_strides(sizes: Ints, channels: int = 3) -> Ints:
    """Channel, row and column strides of `[H, W, channels]` images."""
    return np.array([(1, channels * width, channels) for width in sizes[:, 1].tolist()])


def crop_windows(boxes: Ints, offsets: Ints, strides: Ints) -> Ints:
    """The crop kernel's table `[images, views, 7]`, for images that lie so in one flat buffer."""
    corners, sizes_and_flips = boxes[..., :2], boxes[..., 2:]
    strides = np.broadcast_to(strides[:, None], (*boxes.shape[:2], 3))  # [images, views, 3]
    origins = offsets[:, None, None] + (corners * strides[..., 1:]).sum(2, keepdims=True)
    return np.concatenate([origins, strides, sizes_and_flips], axis=2)
