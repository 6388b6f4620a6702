"""From uniform draws to crop boxes and colour programs, with torchvision's distributions."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from mocofast.data.config import AugmentConfig
from mocofast.data.randomness import Floats, Ints
from mocofast.kernels.color_reference import MAX_SIGMA, ColorOp

_CROP_ATTEMPTS = 10
_MAX_ASPECT = 4 / 3
_MIN_SIGMA = 0.1
CROP_DRAWS = 2 * _CROP_ATTEMPTS + 3
COLOR_DRAWS = 12


@dataclass(frozen=True)
class RandomCrops:
    """Drawn before the images' sizes are known. `draws` is `[images, views, CROP_DRAWS]`."""

    draws: Floats
    min_area: float
    flip_p: float

    def boxes(self, rows: slice, sizes: Ints) -> Ints:
        """`[images, views, 5]`: top, left, height, width, flip. `sizes` is `[images, 2]`."""
        area, aspect, place = np.split(self.draws[rows], [_CROP_ATTEMPTS, 2 * _CROP_ATTEMPTS], 2)
        full_height, full_width = sizes.T[:, :, None, None]
        area = full_height * full_width * (self.min_area + (1 - self.min_area) * area)
        aspect = np.exp(math.log(_MAX_ASPECT) * (2 * aspect - 1))
        heights, widths = np.rint(np.sqrt(area / aspect)), np.rint(np.sqrt(area * aspect))
        fits = (heights > 0) & (heights <= full_height) & (widths > 0) & (widths <= full_width)
        found, attempt = fits.any(2, keepdims=True), fits.argmax(2, keepdims=True)

        def along(tried: Floats, full: Ints, other: Ints, where: Floats) -> tuple[Floats, Floats]:
            # If no attempt fits, take the largest centred crop of an allowed aspect.
            fallback = np.minimum(full, np.rint(other * _MAX_ASPECT))
            extent = np.where(found, np.take_along_axis(tried, attempt, 2), fallback)
            slack = full - extent
            return np.where(found, np.floor(where * (slack + 1)), slack // 2), extent

        top, height = along(heights, full_height, full_width, place[..., :1])
        left, width = along(widths, full_width, full_height, place[..., 1:2])
        flip = place[..., 2:] < self.flip_p
        return np.concatenate([top, left, height, width, flip], axis=2).astype(np.int64)


@dataclass(frozen=True)
class CentreCrops:
    """One square view that spans `share` of the shorter side."""

    share: float

    def boxes(self, rows: slice, sizes: Ints) -> Ints:
        side = np.maximum(np.rint(sizes.min(1, keepdims=True) * self.share), 1)
        columns = [np.rint((sizes - side) / 2), side, side, np.zeros_like(side)]
        return np.concatenate(columns, axis=1).astype(np.int64)[:, None]


def color_programs(draws: Floats, recipe: AugmentConfig) -> NDArray[np.float32]:
    """One program of `kernels.color_reference` for each row of `COLOR_DRAWS` draws."""
    order_keys, amounts, jitter, grey, blur, sigma = np.split(draws, [4, 8, 9, 10, 11], axis=-1)
    strengths = np.array([recipe.brightness, recipe.contrast, recipe.saturation, recipe.hue])
    amounts = np.array([1, 1, 1, 0]) + strengths * (2 * amounts - 1)
    order = order_keys.argsort(-1)
    active = (jitter < recipe.jitter_p) & (strengths[order] > 0)
    slots = [
        (np.where(active, order + ColorOp.BRIGHTNESS, 0), np.take_along_axis(amounts, order, -1)),
        (np.where(grey < recipe.grey_p, ColorOp.SATURATION, 0), np.zeros_like(grey)),
    ]
    ops, slot_amounts = zip(*(reversed(slots) if recipe.grey_first else slots), strict=True)
    sigma = np.where(blur < recipe.blur_p, _MIN_SIGMA + (MAX_SIGMA - _MIN_SIGMA) * sigma, 0)
    return np.concatenate([*ops, *slot_amounts, sigma], axis=-1).astype(np.float32)
