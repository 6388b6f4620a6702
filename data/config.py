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
Ranges = ValueRange | tuple[ValueRange, ...]  # One for all bands, or one for each.


def _is_range(value: object) -> bool:
    match value:
        case (int() | float() as low, int() | float() as high):
            return -math.inf < low < high < math.inf
    return False


@dataclass(frozen=True, kw_only=True)
class DataConfig(Section):
    section = "data"

    path: str = option(
        "", "a folder, tar shards or a list of images: a path, a pattern or a URL", recipe=False
    )
    root: str = option(
        "", "what a list's paths are relative to; by default, its own folder", recipe=False
    )
    label_column: str = option(
        "", "the field that holds the class, or its level of folders, from 1", recipe=False
    )
    group_column: str = option(
        "", "likewise: images with the same value are each other's positives, and no negatives"
    )
    cache_gb: float = option(32.0, "the most that a node keeps of remote data", low=0, recipe=False)
    memory_gb: float | None = option(
        None,
        "the most memory that a node uses to keep decoded images; by default, half of its memory. "
        "0 keeps none",
        low=0,
        recipe=False,
    )
    oversampling: float | None = option(
        None,
        "images are halved for as long as the smallest crop keeps this many pixels per pixel of "
        "its view, along each side. A new run takes 1. With null, images stay whole",
        low=0.125,
    )
    image_size: int = option(224, "side of each view, in pixels", low=8, high=2048)
    channels: int = option(
        3, "bands of an image. 3 is RGB and 1 is grey, as a viewer shows them", low=1, high=256
    )
    tiff_channels: Literal["all", "first"] = option(
        "all", "which channels of an OME or ImageJ TIFF make a picture of 1 or 3 channels"
    )
    backend: BackendName = option("auto", "what decodes the images", recipe=False)
    color: ColorChoice = option("auto", "where jitter, greyscale and blur run", recipe=False)
    workers: int | None = option(
        None,
        "loader processes per rank; by default, from the core count",
        low=0,
        high=512,
        recipe=False,
    )
    order: Literal["random", "shards"] = option(
        "random",
        "how an epoch is ordered. `shards` suits storage that is remote, or slow to seek",
    )
    streams: int | None = option(
        None, "how many places `shards` reads at a time. A new run fits it to the dataset", low=1
    )
    max_pixels: int = option(100_000_000, "larger images are unusable", low=1, recipe=False)
    max_unusable: float = option(
        0.01, "stop once more than this share of files is unusable", low=0, high=1, recipe=False
    )
    value_range: Ranges | None = option(
        None,
        "`[low, high]`, or one such for each band: the values of a deeper-than-8-bit image that "
        "become black and white. Unless there are 3 channels, a new run measures it",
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
    def centre_crop_share(self) -> float:
        """CIFAR-size images are evaluated whole. The paper resizes to 256 and crops 224."""
        return 1.0 if self.image_size <= 64 else 224 / 256


@dataclass(frozen=True, kw_only=True)
class AugmentConfig(Section):
    section = "augment"

    min_area: float = option(0.2, "smallest share of the image in a crop", low=0.001, high=1)
    interpolation: Literal["bilinear", "bicubic"] = option(
        "bilinear", "how a crop is resized. Both are antialiased"
    )
    flip_p: float = option(0.5, "chance of a horizontal flip", low=0, high=1)
    vflip_p: float = option(0.0, "chance of a vertical flip", low=0, high=1)
    rot90_p: float = option(0.0, "chance of one, two or three quarter turns", low=0, high=1)
    jitter_p: float = option(0.8, "chance of colour jitter", low=0, high=1)
    brightness: float = option(0.4, "strength of the jitter's brightness", low=0, high=1)
    contrast: float = option(0.4, "strength of the jitter's contrast", low=0, high=1)
    saturation: float = option(0.4, "strength of the jitter's saturation", low=0, high=1)
    hue: float = option(0.1, "largest hue shift, in turns", low=0, high=0.5)
    grey_p: float = option(0.2, "chance of greyscale", low=0, high=1)
    grey_first: bool = option(False, "greyscale comes before the jitter, as in v1")
    blur_p: float = option(0.5, "chance of a blur with sigma 0.1 to 2", low=0, high=1)
    second_blur_p: float | None = option(
        None, "the same for the second view; by default, `blur_p`", low=0, high=1
    )
    second_solarize_p: float = option(
        0.0, "chance that the second view's values from 128 up are inverted", low=0, high=1
    )
    transform: str = option(
        "", "import:MODULE:FUNCTION, your own augmentation of each uint8 view, applied after ours"
    )
    mean: tuple[float, ...] = option(
        (0.485, 0.456, 0.406),
        "of all channels or of each, from 0 to 1. Unless there are 3, a new run measures it",
        low=0,
        high=1,
    )
    std: tuple[float, ...] = option(
        (0.229, 0.224, 0.225), "the standard deviation, likewise", low=0.001
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if not re.fullmatch(r"|import:[\w.]+:[\w.]+|python:.+", str(self.transform)):
            raise UsageError(
                f"augment.transform is {self.transform!r}. Give import:MODULE:FUNCTION, or pass "
                "the function itself: mocofast.pretrain(config, transform=function)."
            )
