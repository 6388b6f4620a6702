"""The start-up check cases for the data loader's kernels: colour augmentation and cropping."""

from dataclasses import dataclass

import torch
from torch import Tensor

from mocofast.kernels.check_cases.case import Case, Noise
from mocofast.kernels.color import apply_color
from mocofast.kernels.color_reference import ColorOp, color_reference
from mocofast.kernels.comparison import Expected, Tensors
from mocofast.kernels.crop import crop_and_resize, crop_reference


@dataclass(frozen=True)
class ColorCase(Case):
    kernel = "color"
    _TOLERANCE = 4e-3  # This is half of one uint8 level, relative to a mid grey.

    size: int
    channels: int = 3

    def make_inputs(self, noise: Noise) -> Tensors:
        ops = [ColorOp.HUE, ColorOp.BRIGHTNESS, ColorOp.CONTRAST, ColorOp.SATURATION, ColorOp.NONE]
        blur_and_solarize = (0.0, 0), (0.8, 0), (2.0, 0), (0.0, 1), (0.8, 1)
        programs = [[*ops, 0.1, 1.2, 0.6, 1.2, 0, *last] for last in blur_and_solarize]
        # Images that are not RGB have no hue, and their only saturation is greyscale. One image
        # gets greyscale as its last operation, and another as its first.
        if self.channels != 3:
            for program in programs:
                program[0] = program[3] = ColorOp.NONE
            programs[1][3], programs[1][8] = ColorOp.SATURATION, 0
            programs[3][0], programs[3][5] = ColorOp.SATURATION, 0
        images = noise.pixels(len(programs), self.size, self.size, self.channels)
        # One image is darker, or using the wrong image's mean grey for the contrast would not show.
        images[0] //= 2
        return {"images": images, "programs": torch.tensor(programs, device=noise.device)}

    def run(self, inputs: Tensors) -> Tensors:
        return _by_view(apply_color(inputs["images"], inputs["programs"], in_triton=True))

    def expect(self, inputs: Tensors, outputs: Tensors) -> dict[str, Expected]:
        # The reference runs on the CPU, where the blur's convolution cannot use TF32.
        views = color_reference(inputs["images"].cpu(), inputs["programs"].cpu())
        return {name: Expected(view, self._TOLERANCE) for name, view in _by_view(views).items()}


@dataclass(frozen=True)
class CropCase(Case):
    kernel = "crop"
    _TOLERANCE = 4e-3  # This is half of one uint8 level, relative to a mid grey.

    size: int
    bicubic: bool = False
    channels: int = 3

    def make_inputs(self, noise: Noise) -> Tensors:
        side, channels = 2 * self.size + 3, self.channels
        interleaved, planar = (1, channels * side, channels), (side * side, side, 1)
        shrunk_and_flipped = (channels * (side + 1), *interleaved, side - 2, side - 5, 1)
        enlarged = (side + 5, *planar, self.size // 2, self.size - 3, 0)
        windows = torch.tensor([shrunk_and_flipped, enlarged], device=noise.device)
        return {"pixels": noise.pixels(channels * side * side), "windows": windows}

    def run(self, inputs: Tensors) -> Tensors:
        pixels, windows = inputs["pixels"], inputs["windows"]
        return _by_view(
            crop_and_resize(pixels, windows, self.size, True, self.bicubic, self.channels)
        )

    def expect(self, inputs: Tensors, outputs: Tensors) -> dict[str, Expected]:
        # On uint8, torch clips a bicubic overshoot between its two passes. The kernel has only one
        # pass, so the reference computes in floats and is clipped once.
        pixels, windows = inputs["pixels"].cpu().float(), inputs["windows"].cpu()
        views = crop_reference(pixels, windows, self.size, self.bicubic, self.channels)
        views = views.round().clamp(0, 255).to(torch.uint8)
        return {name: Expected(view, self._TOLERANCE) for name, view in _by_view(views).items()}


def _by_view(views: Tensor) -> Tensors:
    return {f"view {number}": view for number, view in enumerate(views)}
