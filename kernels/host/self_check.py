"""A check that the C++ crop and colour code compiles here and matches the torch references."""

from functools import cache

import torch

from mocofast.kernels.color_reference import ColorOp, color_reference
from mocofast.kernels.comparison import Gap, first_fault
from mocofast.kernels.crop import crop_reference
from mocofast.kernels.host.views import color_in_cpp, crop_in_cpp

# The source's and the view's pixels per side. Both are odd, so that the vectorised loops have a
# remainder.
_SIDE, _SIZE = 37, 19


@cache
def why_views_cannot_run_in_cpp() -> str | None:
    return first_fault(_gaps)


def _gaps() -> list[Gap]:
    generator = torch.Generator().manual_seed(0)
    pixels = torch.randint(64, 192, (3 * _SIDE**2,), dtype=torch.uint8, generator=generator)
    windows = torch.tensor([(6, 1, 3 * _SIDE, 3, 35, 33, 1), (0, 1, 3 * _SIDE, 3, 9, 14, 0)])
    ops = [ColorOp.HUE, ColorOp.BRIGHTNESS, ColorOp.CONTRAST, ColorOp.SATURATION, ColorOp.NONE]
    programs = torch.tensor([[*ops, 0.1, 1.2, 0.6, 1.2, 0, *last] for last in ((0, 0), (0.8, 1))])
    views = crop_reference(pixels, windows, _SIZE)
    errors = {
        "crop": crop_in_cpp(pixels, windows, _SIZE, False, 3).int() - views,
        "colour": color_in_cpp(views, programs).int() - color_reference(views, programs),
    }
    return [Gap(name, "levels of 255", int(error.abs().max()), 1) for name, error in errors.items()]
