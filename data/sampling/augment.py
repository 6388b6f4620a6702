"""Turning uniform random numbers into crop boxes and colour augmentation parameters.

The parameters have the same distributions as in torchvision's transforms.
"""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from mocofast.data.config import AugmentConfig
from mocofast.data.randomness import Floats, Ints
from mocofast.data.sampling.views import ViewGroup
from mocofast.kernels.color_reference import MAX_SIGMA, ColorOp

_CROP_ATTEMPTS = 10
MAX_ASPECT = 4 / 3
_MIN_SIGMA = 0.1
CROP_DRAWS = 2 * _CROP_ATTEMPTS + 3
COLOR_DRAWS = 13  # Add any new draw at the end, so that the existing draws keep their values.
TURN_DRAWS = 3


@dataclass(frozen=True)
class RandomCrops:
    """The random numbers for a batch's random resized crops, drawn before image sizes are known.

    `draws` is `[images, views, CROP_DRAWS]`. `boxes` turns them into crops, given the sizes.
    """

    draws: Floats
    min_area: Floats  # `min_area`, `max_area` and `flip_p` are each `[views, 1]`.
    max_area: Floats
    flip_p: Floats

    @classmethod
    def of(cls, draws: Floats, views: list[ViewGroup]) -> "RandomCrops":
        limits = [(view.recipe.min_area, view.max_area, view.recipe.flip_p) for view in views]
        return cls(draws, *np.array(limits).T[..., None])

    def boxes(self, rows: slice | Ints, sizes: Ints) -> Ints:
        """Return the crop boxes of the images at `rows`, whose heights and widths are `sizes`.

        `sizes` is `[images, 2]`. The result is `[images, views, 5]`: top, left, height, width,
        flip.
        """
        draws = self.draws[rows]
        area_draws, aspect_draws = np.split(draws[..., : 2 * _CROP_ATTEMPTS], 2, axis=2)
        top_draw, left_draw, flip_draw = np.split(draws[..., 2 * _CROP_ATTEMPTS :], 3, axis=2)
        full_height, full_width = sizes.T[:, :, None, None]

        # torchvision tries ten areas and aspect ratios, and takes the first that fits in the image.
        share = self.min_area + (self.max_area - self.min_area) * area_draws
        area = full_height * full_width * share
        aspect = np.exp(math.log(MAX_ASPECT) * (2 * aspect_draws - 1))
        heights, widths = np.rint(np.sqrt(area / aspect)), np.rint(np.sqrt(area * aspect))
        fits = (heights > 0) & (heights <= full_height) & (widths > 0) & (widths <= full_width)
        any_fits, first_fit = fits.any(2, keepdims=True), fits.argmax(2, keepdims=True)

        def start_and_extent(
            attempts: Floats, full: Ints, other_full: Ints, draw: Floats
        ) -> tuple[Floats, Floats]:
            # If no attempt fits, take the largest centred crop with an allowed aspect ratio.
            largest = np.minimum(full, np.rint(other_full * MAX_ASPECT))
            extent = np.where(any_fits, np.take_along_axis(attempts, first_fit, 2), largest)
            slack = full - extent
            return np.where(any_fits, np.floor(draw * (slack + 1)), slack // 2), extent

        top, height = start_and_extent(heights, full_height, full_width, top_draw)
        left, width = start_and_extent(widths, full_width, full_height, left_draw)
        flip = flip_draw < self.flip_p
        return np.concatenate([top, left, height, width, flip], axis=2).astype(np.int64)


@dataclass(frozen=True)
class CentreCrops:
    """One square centre crop for each image, spanning the fraction `share` of its shorter side."""

    share: float

    def boxes(self, rows: slice | Ints, sizes: Ints) -> Ints:
        side = np.maximum(np.rint(sizes.min(1, keepdims=True) * self.share), 1)
        top_and_left, no_flip = np.rint((sizes - side) / 2), np.zeros_like(side)
        return np.concatenate([top_and_left, side, side, no_flip], axis=1).astype(np.int64)[:, None]


def turns(draws: Floats, recipe: AugmentConfig) -> NDArray[np.bool_]:
    """Turn uniform draws `[..., TURN_DRAWS]` into flags for a random vertical flip and rotation.

    The flip comes first, and the rotation is by a multiple of 90 degrees. Both are encoded in the
    three flags that `mocofast.data.turns.turn` takes: flip rows, flip columns, and transpose.
    """
    flip_draw, turn_draw, quarters_draw = np.moveaxis(draws, -1, 0)
    quarters = np.where(turn_draw < recipe.rot90_p, 1 + np.floor(3 * quarters_draw), 0)
    flips_rows = (flip_draw < recipe.vflip_p) ^ (quarters >= 2)
    flips_columns = (quarters == 1) | (quarters == 2)
    return np.stack([flips_rows, flips_columns, quarters % 2 == 1], axis=-1)


def color_programs(draws: Floats, recipe: AugmentConfig, view: int = 0) -> NDArray[np.float32]:
    """Turn each row of `COLOR_DRAWS` uniform draws into one view's colour augmentation parameters.

    A result row is a "program" in the layout of `kernels.color_reference`: it encodes the jitter,
    greyscale, blur and solarisation. `view=1` selects the recipe's settings for the second view.
    """
    order_draws, amount_draws = draws[..., 0:4], draws[..., 4:8]
    jitter_draw, grey_draw, blur_draw, sigma_draw, solarize_draw = np.split(draws[..., 8:], 5, -1)
    blur_p, solarize_p = recipe.blur_p, 0.0
    if view == 1:
        blur_p = blur_p if recipe.second_blur_p is None else recipe.second_blur_p
        solarize_p = recipe.second_solarize_p

    # The colour jitter's four operations run in a random order.
    strengths = np.array([recipe.brightness, recipe.contrast, recipe.saturation, recipe.hue])
    neutral = np.array([1, 1, 1, 0])
    amounts = neutral + strengths * (2 * amount_draws - 1)
    order = order_draws.argsort(-1)
    active = (jitter_draw < recipe.jitter_p) & (strengths[order] > 0)
    jitter_ops = np.where(active, ColorOp.BRIGHTNESS + order, ColorOp.NONE)
    jitter_amounts = np.take_along_axis(amounts, order, -1)

    grey_op = np.where(grey_draw < recipe.grey_p, ColorOp.SATURATION, ColorOp.NONE)
    grey_amount = np.zeros_like(grey_draw)
    if recipe.grey_first:
        slots = [grey_op, jitter_ops, grey_amount, jitter_amounts]
    else:
        slots = [jitter_ops, grey_op, jitter_amounts, grey_amount]

    sigma = _MIN_SIGMA + (MAX_SIGMA - _MIN_SIGMA) * sigma_draw
    blur = np.where(blur_draw < blur_p, sigma, 0)
    return np.concatenate([*slots, blur, solarize_draw < solarize_p], axis=-1).astype(np.float32)
