"""The format of colour augmentations, and their torch reference on uint8 `[N, H, W, C]` images.

An image's augmentations are described by its colour program, which is one row of numbers: `SLOTS`
operations (`ColorOp`) in the order applied, their `SLOTS` amounts, the Gaussian blur's sigma, and 1
if the result is solarised. For images that do not have three channels, grey is the plain mean of
the channels, and there is no hue shift.
"""

import math
from collections.abc import Callable
from enum import IntEnum

import torch
import torch.nn.functional as F
from torch import Tensor

SLOTS = 5
SIGMA, SOLARIZE, PROGRAM_LENGTH = range(2 * SLOTS, 2 * SLOTS + 3)
MAX_SIGMA = 2.0
BLUR_RADIUS = math.ceil(3 * MAX_SIGMA)
LUMA = (0.299, 0.587, 0.114)
_PIXELS_IN_CACHE = 1 << 16

# An operation takes `[N, C, H, W]` images, and one amount for each image.
Operation = Callable[[Tensor, Tensor], Tensor]


class ColorOp(IntEnum):
    """The colour jitter operations that an image's colour program can list.

    Greyscale is SATURATION with an amount of 0. HUE's amount is in full turns of the colour wheel.
    """

    NONE = 0
    BRIGHTNESS = 1
    CONTRAST = 2
    SATURATION = 3
    HUE = 4


def color_reference(images: Tensor, programs: Tensor) -> Tensor:
    result = torch.empty_like(images)
    pixels = images.shape[1] * images.shape[2]
    chunk = max(1, _PIXELS_IN_CACHE // pixels) if images.is_cpu else len(images)
    for source, program, target in zip(
        images.split(chunk), programs.split(chunk), result.split(chunk), strict=True
    ):
        planes = torch.stack(source.unbind(3), dim=1).float()
        _run_programs_(planes, program)
        for channel, plane in enumerate(planes.round_().to(torch.uint8).unbind(1)):
            target[..., channel] = plane
    return result


def _run_programs_(planes: Tensor, programs: Tensor) -> None:
    """Apply each image's colour augmentations in place, to float images `planes` `[N, C, H, W]`.

    Row `i` of `programs` lists the operations of image `i`. At each position in that list, all the
    images that have the same operation are processed together.
    """
    rows = programs.tolist()
    for slot in range(SLOTS):
        for op, function in _FUNCTIONS.items():
            chosen = [image for image, row in enumerate(rows) if row[slot] == op]
            _apply_(function, planes, chosen, amounts=programs[:, SLOTS + slot])
    for place, function in (SIGMA, _blur), (SOLARIZE, _solarize):
        chosen = [image for image, row in enumerate(rows) if row[place] > 0]
        _apply_(function, planes, chosen, amounts=programs[:, place])


def _apply_(function: Operation, planes: Tensor, chosen: list[int], amounts: Tensor) -> None:
    amounts = amounts[:, None, None, None]
    if len(chosen) == len(planes):
        planes.copy_(function(planes, amounts))
    elif chosen:
        planes[chosen] = function(planes[chosen], amounts[chosen])


def _grey(planes: Tensor) -> Tensor:
    if planes.shape[1] != 3:
        return planes.mean(1, keepdim=True)
    red, green, blue = planes.chunk(3, dim=1)
    return (red * LUMA[0]).add_(green, alpha=LUMA[1]).add_(blue, alpha=LUMA[2])


def _brightness_(planes: Tensor, amount: Tensor) -> Tensor:
    return planes.mul_(amount).clamp_(0, 255)


def _contrast_(planes: Tensor, amount: Tensor) -> Tensor:
    rest = _grey(planes.mean((2, 3), keepdim=True)) * (1 - amount)
    return planes.mul_(amount).add_(rest).clamp_(0, 255)


def _saturation_(planes: Tensor, amount: Tensor) -> Tensor:
    rest = _grey(planes).mul_(1 - amount)
    return planes.mul_(amount).add_(rest).clamp_(0, 255)


def _hue(planes: Tensor, amount: Tensor) -> Tensor:
    """Return the RGB images `[N, 3, H, W]` with their HSV hue rotated by `amount` full turns.

    Each pixel's largest and smallest channel values stay the same.
    """
    red, green, blue = planes.chunk(3, dim=1)
    high, low = red.maximum(green).maximum(blue), red.minimum(green).minimum(blue)
    chroma = high - low
    sixths_from_red = (chroma + green).add_(blue).sub_(red).sub_(low).div_(chroma + 1e-6)
    hue = sixths_from_red.copysign_(green - blue).div_(6).add_(amount)
    turns = hue - planes.new_tensor([0, 1 / 3, 2 / 3]).view(3, 1, 1)
    # A channel is at its maximum within a sixth of a turn of its own hue, and fades to the minimum
    # over the next sixth.
    fade = turns.sub_(turns.round()).abs_().mul_(6).sub_(1).clamp_(0, 1)
    return torch.addcmul(high, fade, chroma, value=-1)


def _blur(planes: Tensor, sigma: Tensor) -> Tensor:
    reach = (3 * sigma).ceil()
    radius = int(reach.max())
    distance = torch.arange(-radius, radius + 1, device=planes.device).abs()
    taps = torch.exp(-0.5 * (distance / sigma) ** 2) * (distance <= reach)
    taps = (taps / taps.sum(3, keepdim=True)).repeat_interleave(planes.shape[1], dim=0)
    stacked = F.pad(planes, [radius] * 4, mode="reflect").flatten(0, 1)[None]
    for kernel in (taps, taps.transpose(2, 3)):
        stacked = F.conv2d(stacked, kernel, groups=len(taps))
    return stacked.reshape(planes.shape)


def _solarize(planes: Tensor, _: Tensor) -> Tensor:
    """Return the images solarised: each value of 128 or more becomes 255 minus that value."""
    return planes.minimum(255 - planes)


_FUNCTIONS: dict[ColorOp, Operation] = {
    ColorOp.BRIGHTNESS: _brightness_,
    ColorOp.CONTRAST: _contrast_,
    ColorOp.SATURATION: _saturation_,
    ColorOp.HUE: _hue,
}
