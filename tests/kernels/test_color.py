import math

import numpy as np
import pytest
import torch
from torchvision.transforms.v2.functional import gaussian_blur

from mocofast import Config
from mocofast.data.config import AugmentConfig
from mocofast.data.sampling.augment import COLOR_DRAWS, color_programs
from mocofast.data.sampling.views import suited_to
from mocofast.kernels.color import apply_color
from tests.support import mean_error, picture
from tests.torchvision_views import SINGLE_OPERATIONS, recolor, single_program


def run(images, programs, device, in_triton):
    tensors = torch.tensor(np.array(images)), torch.tensor(programs, dtype=torch.float32)
    return apply_color(*(tensor.to(device) for tensor in tensors), in_triton).cpu()


@pytest.mark.parametrize("name", SINGLE_OPERATIONS)
@pytest.mark.parametrize("size", [(8, 8), (70, 53)])
def test_each_operation_matches_torchvision(in_triton, device, name, size):
    image, program = picture(0, *size), single_program(name)
    # In floats, since torchvision's uint8 path truncates. Ours rounds once, at the end.
    wanted = 255 * recolor(image / 255, program)
    assert (run([image], [program], device, in_triton)[0] - wanted).abs().max() < 0.75


@pytest.mark.parametrize("preset", ["v1", "v2", "v3"])
def test_whole_recipe_matches_torchvision(in_triton, device, preset):
    draws = np.random.default_rng(0).random((12, COLOR_DRAWS))
    programs = color_programs(draws, Config.preset(preset).augment, view=1)
    images = [picture(seed, 40, 40) for seed in range(12)]
    wanted = torch.stack(list(map(recolor, images, programs)))
    assert mean_error(run(images, programs, device, in_triton), wanted) < 2


def test_contrast_centres_on_the_mean_after_earlier_operations(in_triton, device):
    image, program = picture(1), [1, 2, 0, 0, 0, 1.9, 0.0, 0, 0, 0, 0, 0]
    assert mean_error(run([image], [program], device, in_triton)[0], recolor(image, program)) <= 1


def recolor_bands(image, program):
    """In float64, from the words of the docs."""
    values = image.double().permute(2, 0, 1)
    *slots, sigma, solarize = map(float, program)
    for op, amount in zip(slots[:5], slots[5:], strict=True):
        if op:
            anchor = {1: 0, 2: values.mean(), 3: values.mean(0)}[op]
            values = (anchor + amount * (values - anchor)).clamp(0, 255)
    if sigma:
        values = gaussian_blur(values, [2 * math.ceil(3 * sigma) + 1] * 2, [sigma] * 2)
    return (values.minimum(255 - values) if solarize else values).permute(1, 2, 0)


@pytest.mark.slow
@pytest.mark.parametrize("channels", [1, 2, 13, 16])
@pytest.mark.parametrize("grey_first", [False, True])
def test_any_number_of_bands_matches_float64(in_triton, device, channels, grey_first):
    recipe = AugmentConfig(grey_p=0.5, grey_first=grey_first, brightness=0.9, second_solarize_p=0.3)
    rng = np.random.default_rng(channels)
    programs = color_programs(rng.random((6, COLOR_DRAWS)), suited_to(channels, recipe), view=1)
    images = torch.from_numpy(rng.integers(0, 256, (6, 20, 130, channels), np.uint8))
    found = apply_color(images.to(device), torch.from_numpy(programs).to(device), in_triton).cpu()
    wanted = torch.stack(list(map(recolor_bands, images, programs)))
    assert (found - wanted).abs().max() < 0.8
