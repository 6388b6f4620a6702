"""The `data.*` and `augment.*` config keys."""

import math
import re
from dataclasses import dataclass
from typing import Literal

from mocofast.base.errors import UsageError
from mocofast.base.options import Section, option

BackendName = Literal["auto", "dali", "nvjpeg", "cpu", "memory"]
ColorChoice = Literal["auto", "fused"]
ValueRange = tuple[float, float]
Ranges = ValueRange | tuple[ValueRange, ...]  # One range for all channels, or one for each.


def _is_range(value: object) -> bool:
    match value:
        case (int() | float() as low, int() | float() as high):
            return -math.inf < low < high < math.inf
    return False


@dataclass(frozen=True, kw_only=True)
class DataConfig(Section):
    section = "data"

    path: str = option(
        "",
        "the training images: a folder, tar shards or a file that lists images. Give a path, a "
        "glob pattern or a URL",
        recipe=False,
    )
    root: str = option(
        "",
        "the folder that the paths in an image list are relative to; by default, the list's own "
        "folder",
        recipe=False,
    )
    label_column: str = option(
        "",
        "the column or metadata field that holds each image's class, or the level of folders that "
        "does, counted from 1",
        recipe=False,
    )
    group_column: str = option(
        "",
        "the column or level of folders that identifies related images, such as a patient ID. "
        "Related images are used as positive pairs, never as negatives",
    )
    cache_gb: float = option(
        32.0, "the size limit of each node's disk cache of remote data, in GB", low=0, recipe=False
    )
    memory_gb: float | None = option(
        None,
        "the most memory that each node uses to cache decoded images, in GB; by default, half of "
        "its memory. 0 turns this cache off",
        low=0,
        recipe=False,
    )
    oversampling: float | None = option(
        None,
        "how much detail is kept when large images are downscaled before cropping. An image is "
        "halved in size for as long as its smallest crop keeps this many times the view's pixels "
        "per side. A new run uses 1. With null, images keep their full size",
        low=0.125,
    )
    image_size: int = option(
        224, "the resolution of each view, in pixels per side", low=8, high=2048
    )
    channels: int = option(
        3,
        "the number of channels (bands) in an image. With 3 or 1, images are converted to RGB or "
        "grey, as a viewer would show them",
        low=1,
        high=256,
    )
    tiff_channels: Literal["all", "first"] = option(
        "all",
        "whether all channels of an OME or ImageJ TIFF are used, or only the first. It applies "
        "when data.channels is 1 or 3",
    )
    backend: BackendName = option(
        "auto", "the loader backend that decodes and crops the images", recipe=False
    )
    color: ColorChoice = option(
        "auto",
        "where colour jitter, greyscale and blur run. `fused` runs them as one kernel in the "
        "training process. `auto` may move them to the loader's workers, on a CPU or with "
        "augment.transform",
        recipe=False,
    )
    workers: int | None = option(
        None,
        "the number of loader processes per rank; by default, chosen from the core count",
        low=0,
        high=512,
        recipe=False,
    )
    order: Literal["random", "shards"] = option(
        "random",
        "the order in which an epoch reads the images. `shards` reads blocks of consecutive "
        "images, which suits storage that is remote or slow to seek",
    )
    streams: int | None = option(
        None,
        "the number of blocks of consecutive images that are read side by side when data.order is "
        "`shards`. A new run chooses it from the dataset's size",
        low=1,
    )
    max_pixels: int = option(
        100_000_000,
        "the most pixels that an image may have. A larger image counts as unusable",
        low=1,
        recipe=False,
    )
    max_unusable: float = option(
        0.01,
        "stop once more than this fraction of the dataset's files has proved unusable",
        low=0,
        high=1,
        recipe=False,
    )
    value_range: Ranges | None = option(
        None,
        "the stored values that become black and white in images of more than 8 bits: `[low, "
        "high]`, or one such pair for each channel. Unless data.channels is 3, a new run measures "
        "it",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        ranges = self.value_range
        is_for_each = isinstance(ranges, tuple) and len(ranges) in (1, self.channels)
        if ranges is not None and not (
            _is_range(ranges) or (is_for_each and all(map(_is_range, ranges)))
        ):
            raise UsageError(
                f"data.value_range is {self.value_range}. "
                "Give two numbers, the lower one first, such as [0,4095], or such a pair for each "
                f"of the {self.channels} data.channels."
            )

    @property
    def first_channel(self) -> bool:
        """Whether a TIFF of several channels shows only its first one."""
        return self.tiff_channels == "first"

    @property
    def centre_crop_share(self) -> float:
        """The fraction of an image's shorter side that evaluation's centre crop covers.

        The paper resizes to 256 pixels and crops 224. CIFAR-size images are evaluated whole.
        """
        return 1.0 if self.image_size <= 64 else 224 / 256


@dataclass(frozen=True, kw_only=True)
class AugmentConfig(Section):
    section = "augment"

    min_area: float = option(
        0.2, "the smallest fraction of an image's area that a random crop covers", low=0.001, high=1
    )
    interpolation: Literal["bilinear", "bicubic"] = option(
        "bilinear", "the filter that resizes a crop. Both choices are antialiased"
    )
    flip_p: float = option(0.5, "the probability of a horizontal flip", low=0, high=1)
    vflip_p: float = option(0.0, "the probability of a vertical flip", low=0, high=1)
    rot90_p: float = option(
        0.0, "the probability of a rotation by 90, 180 or 270 degrees", low=0, high=1
    )
    jitter_p: float = option(0.8, "the probability of colour jitter", low=0, high=1)
    brightness: float = option(
        0.4, "the colour jitter scales brightness by up to this fraction, up or down", low=0, high=1
    )
    contrast: float = option(
        0.4, "the colour jitter scales contrast by up to this fraction, up or down", low=0, high=1
    )
    saturation: float = option(
        0.4, "the colour jitter scales saturation by up to this fraction, up or down", low=0, high=1
    )
    hue: float = option(
        0.1,
        "the colour jitter's largest hue shift, as a fraction of the colour wheel",
        low=0,
        high=0.5,
    )
    grey_p: float = option(0.2, "the probability of conversion to greyscale", low=0, high=1)
    grey_first: bool = option(
        False, "apply the random greyscale before the colour jitter, as MoCo v1 does"
    )
    blur_p: float = option(
        0.5, "the probability of a Gaussian blur, with a sigma of 0.1 to 2", low=0, high=1
    )
    second_blur_p: float | None = option(
        None,
        "the probability of a Gaussian blur in the second view; by default, augment.blur_p",
        low=0,
        high=1,
    )
    second_solarize_p: float = option(
        0.0,
        "the probability that the second view is solarised, which inverts values from 128 up",
        low=0,
        high=1,
    )
    transform: str = option(
        "",
        "your own augmentation, given as import:MODULE:FUNCTION. It is applied to each uint8 view "
        "after the built-in augmentations",
    )
    mean: tuple[float, ...] = option(
        (0.485, 0.456, 0.406),
        "the mean with which views are normalised, on a scale of 0 to 1: one value for all "
        "channels, or one for each. Unless data.channels is 3, a new run measures it",
        low=0,
        high=1,
    )
    std: tuple[float, ...] = option(
        (0.229, 0.224, 0.225),
        "the standard deviation with which views are normalised, on a scale of 0 to 1: one value "
        "for all channels, or one for each. Unless data.channels is 3, a new run measures it",
        low=0.001,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if not re.fullmatch(r"|import:[\w.]+:[\w.]+|python:.+", str(self.transform)):
            raise UsageError(
                f"augment.transform is {self.transform!r}. Give import:MODULE:FUNCTION, or pass "
                "the function itself: mocofast.pretrain(config, transform=function)."
            )
