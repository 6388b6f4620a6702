import numpy as np
import pytest
import torch

from mocofast import Config
from mocofast.data.sampling.augment import COLOR_DRAWS, color_programs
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
