"""The base class of the loader's backends, which turn a batch's plan into cropped views.

A backend decodes, crops, resizes and flips in two stages: `prepare` runs on the CPU, and `finish`
puts the views on the device.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Generic, TypeVar

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from mocofast.data.backends.choice import LoaderSettings
from mocofast.data.cache.shared import SharedImages
from mocofast.data.decode import MayShrink, Picture, Pixels, read_picture
from mocofast.data.images.errors import UnusableImage
from mocofast.data.images.reduced import OVERSAMPLING, Reduction, reduced_by, view_of
from mocofast.data.randomness import Ints
from mocofast.data.sampling.sampler import Plan
from mocofast.data.sampling.views import ViewGroup, group_of_each_view, with_places
from mocofast.data.source import Source
from mocofast.data.unusable import Unusable, load_rows
from mocofast.kernels.crop import crop_and_resize
from mocofast.kernels.host.views import crop_in_cpp

Payload = TypeVar("Payload")


@dataclass
class Prepared(Generic[Payload]):
    """A half-loaded batch, which a backend's `prepare` returns and its `finish` completes.

    The `payload` is specific to the backend, such as encoded files or cropped views.
    """

    plan: Plan
    payload: Payload
    unusable: list[Unusable] = field(default_factory=list)
    # The decoder's error, if `finish` had to decode the batch again with Pillow.
    decoder_error: str | None = None


class Backend(ABC, Generic[Payload]):
    def __init__(
        self, source: Source, settings: LoaderSettings, cache: SharedImages | None = None
    ) -> None:
        self.source, self.settings, self.device = source, settings, settings.views_device
        self.cache = cache

    @abstractmethod
    def prepare(self, plan: Plan) -> Prepared[Payload]:
        """Do the CPU stage of loading a batch, such as reading its files.

        This runs in a worker process, so it must not touch the GPU.
        """

    @abstractmethod
    def finish(self, prepared: Prepared[Payload]) -> list[Tensor]:
        """Do the device stage of loading a batch, and return its cropped and resized views.

        The result has one uint8 `[images, views, size, size, channels]` tensor for each group of
        views. On a GPU this runs in a background thread.
        """

    def decode(self, data: bytes | UnusableImage, may_shrink: MayShrink | None = None) -> Picture:
        if isinstance(data, UnusableImage):
            raise data
        settings = self.settings
        return read_picture(
            data,
            settings.max_pixels,
            settings.value_range,
            settings.channels,
            may_shrink,
            settings.first_channel,
        )

    def picture(self, sample: int) -> Pixels:
        return self.decode(self.source.wait_for([sample])[0]).pixels

    def reduced_picture(self, data: bytes | UnusableImage) -> Pixels:
        """Decode a file, and downscale it as far as `settings.resolution` allows, if that is set.

        The result is the image that the cache would hold, and that views are cropped from.
        """
        resolution = self.settings.resolution
        if resolution is None:
            return self.decode(data).pixels
        picture = self.decode(data, resolution.factor)
        decoded = picture.reduction
        height, width = (decoded.height, decoded.width) if decoded else picture.pixels.shape[:2]
        return reduced_by(resolution.factor(height, width), picture.pixels, decoded)

    def load_into_cache(
        self, plan: Plan, unusable: list[Unusable], if_no_room: Callable[[int, Pixels], None]
    ) -> Ints:
        """Decode and cache the plan's uncached images, and return every image's cache location.

        The result is `[images, 3]`: each image's offset in the cache, height and width. If the
        cache has no room for an image, `if_no_room(row, pixels)` is called, and that row's height
        is 0.
        """
        cache = self.cache
        assert cache is not None
        places = cache.find(plan.ids)

        def load(row: int, sample: int, data: bytes) -> None:
            pixels = self.reduced_picture(data)
            if (offset := cache.add(sample, pixels)) is None:
                if_no_room(row, pixels)
            else:
                places[row] = offset, *pixels.shape[:2]

        if missing := np.flatnonzero(places[:, 1] == 0).tolist():
            list(load_rows(self.source, plan, missing, load, unusable))
        return places

    def windows_at(self, places: Ints, plan: Plan, rows: slice | Ints) -> Ints:
        """Return the crop kernel's table of crops (see `crop_windows`) for the plan's `rows`.

        `places` gives the offset, height and width of each of those images in a flat pixel buffer.
        """
        offsets, sizes = places[:, 0], places[:, 1:]
        strides = interleaved_strides(sizes, self.settings.channels)
        return crop_windows(plan.crops.boxes(rows, sizes), offsets, strides)

    def views_on_host(self, data: bytes, plan: Plan, row: int) -> list[Tensor]:
        """Decode the file of the plan's image number `row` on the CPU, and crop its views.

        The result has one `[views, size, size, channels]` tensor for each group of views.
        """
        if self.settings.resolution:
            return self.views_of_picture(self.reduced_picture(data), plan, row)

        # With no fixed resolution, as in evaluation, a JPEG is decoded at the smallest scale that
        # these particular crops allow.
        def boxes_in(height: int, width: int) -> Ints:
            return plan.crops.boxes(slice(row, row + 1), np.array([[height, width]]))

        def may_shrink(height: int, width: int) -> float:
            sizes = [view.size for view in group_of_each_view(plan.groups)]
            if min(height, width) < 2 * OVERSAMPLING * max(sizes):
                return 1
            return float((boxes_in(height, width)[0, :, 2:4].min(1) / sizes).min()) / OVERSAMPLING

        picture = self.decode(data, may_shrink)
        if reduction := picture.reduction:
            (boxes,) = boxes_in(reduction.height, reduction.width)
            return _views_of_reduced(picture.pixels, reduction, boxes, plan.groups)
        return self.views_of_picture(picture.pixels, plan, row)

    def views_of_picture(self, picture: Pixels, plan: Plan, row: int) -> list[Tensor]:
        height, width, channels = picture.shape
        windows = self.windows_at(np.array([[0, height, width]]), plan, slice(row, row + 1))
        pixels = torch.from_numpy(picture).flatten()
        groups = self.crop(pixels, torch.from_numpy(windows), plan.groups, channels, in_worker=True)
        return [views[0] for views in groups]

    def crop(
        self,
        pixels: Tensor,
        windows: Tensor,
        groups: Sequence[ViewGroup],
        channels: int,
        in_worker: bool = False,
    ) -> list[Tensor]:
        """Crop, resize and flip views out of the flat `pixels` buffer, as `windows` describes.

        `windows` is a table from `crop_windows`. The result has one tensor for each group of views,
        of shape `[images, views, size, size, channels]`.
        """
        in_triton = self.settings.runs_in_triton("crop") and not in_worker
        crop = partial(crop_and_resize, in_triton=in_triton)
        if self.settings.in_cpp and pixels.is_cpu and not in_triton:
            crop = partial(crop_in_cpp)
        results = []
        for group, place in with_places(groups):
            own = windows[:, place].flatten(0, 1)
            views = crop(pixels, own, group.size, bicubic=group.is_bicubic, channels=channels)
            results.append(views.view(len(windows), group.count, *views.shape[1:]))
        return results


def _views_of_reduced(
    pixels: Pixels, reduction: Reduction, boxes: Ints, groups: Sequence[ViewGroup]
) -> list[Tensor]:
    image, results = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels), []
    for group, place in with_places(groups):
        cut = [
            view_of(image, reduction, box, group.size, group.is_bicubic)
            for box in boxes[place].tolist()
        ]
        results.append(torch.from_numpy(np.stack(cut)))
    return results


def interleaved_strides(sizes: Ints, channels: int = 3) -> Ints:
    """Return the channel, row and column strides of contiguous `[H, W, channels]` images.

    `sizes` has each image's height and width, and the result is `[images, 3]`.
    """
    return np.array([(1, channels * width, channels) for width in sizes[:, 1].tolist()])


def crop_windows(boxes: Ints, offsets: Ints, strides: Ints) -> Ints:
    """Build the crop kernel's table `[images, views, 7]`, for images in one flat pixel buffer.

    `offsets` and `strides` locate each image in the buffer, and `boxes` gives its crops. An entry
    has the offset of the crop's first pixel, three strides, its height and width, and a flip flag.
    """
    corners, sizes_and_flips = boxes[..., :2], boxes[..., 2:]
    strides = np.broadcast_to(strides[:, None], (*boxes.shape[:2], 3))  # [images, views, 3]
    origins = offsets[:, None, None] + (corners * strides[..., 1:]).sum(2, keepdims=True)
    return np.concatenate([origins, strides, sizes_and_flips], axis=2)
