"""The oracle for augmentation: torchvision's own operations at given parameters."""

import math

import torch
import torchvision.transforms.v2.functional as F

JITTER = {1: F.adjust_brightness, 2: F.adjust_contrast, 3: F.adjust_saturation, 4: F.adjust_hue}
SINGLE_OPERATIONS = {
    "nothing": (0, 0, 0),
    "brightness": (1, 1.4, 0),
    "contrast": (2, 0.6, 0),
    "saturation": (3, 1.4, 0),
    "grey": (3, 0, 0),
    "hue": (4, -0.4, 0),
    "blur": (0, 0, 2),
    "solarize": (0, 0, 0),
    "blur and solarize": (0, 0, 1),
}


def single_program(name):
    op, amount, sigma = SINGLE_OPERATIONS[name]
    return [0, 0, op, 0, 0, 0, 0, amount, 0, 0, sigma, float("solarize" in name)]


def crop(pixels, box, size, bicubic=False):
    top, left, height, width, flip = map(int, box)
    image = torch.as_tensor(pixels).permute(2, 0, 1)
    mode = F.InterpolationMode.BICUBIC if bicubic else F.InterpolationMode.BILINEAR
    view = F.resized_crop(image, top, left, height, width, [size, size], mode, antialias=True)
    return (F.horizontal_flip(view) if flip else view).permute(1, 2, 0)


def recolor(pixels, program):
    image = torch.as_tensor(pixels).permute(2, 0, 1)
    *slots, sigma, solarize = map(float, program)
    for op, amount in zip(slots[:5], slots[5:], strict=True):
        if (op, amount) == (3, 0):
            image = F.rgb_to_grayscale(image, 3)
        elif op:
            image = JITTER[op](image, amount)
    if sigma:
        image = F.gaussian_blur(image, [2 * math.ceil(3 * sigma) + 1] * 2, [sigma] * 2)
    if solarize:
        image = F.solarize(image, 0.5 if image.is_floating_point() else 128)
    return image.permute(1, 2, 0)
