"""Our parameters' distributions against samples of torchvision's."""

import numpy as np
import pytest
import torch
from torchvision.transforms import ColorJitter, RandomResizedCrop

from mocofast import Config
from mocofast.data.sampling.sampler import Sampler
from mocofast.data.turns import turn
from tests.support import two_views

SAMPLES = 3000


def plan(preset="v2"):
    augment = Config.preset(preset).augment
    return Sampler(count=SAMPLES, batch_size=SAMPLES, groups=two_views(augment)).plan(0)


def assert_same_distribution(ours, theirs):
    """Two-sample Kolmogorov-Smirnov, at p = 0.001."""
    points = np.concatenate([ours, theirs])
    first, second = (np.searchsorted(np.sort(s), points, "right") / len(s) for s in (ours, theirs))
    assert np.abs(first - second).max() < 1.95 * np.sqrt(1 / len(ours) + 1 / len(theirs))


@pytest.mark.parametrize("size", [(375, 500), (32, 32), (40, 300), (1, 1)])
def test_crop_boxes(size):
    torch.manual_seed(0)
    image = torch.empty(3, *size)
    theirs = [RandomResizedCrop.get_params(image, (0.2, 1), (3 / 4, 4 / 3)) for _ in range(SAMPLES)]
    ours = plan().crops.boxes(slice(None), np.array([size] * SAMPLES))
    for column in range(4):
        assert_same_distribution(ours[:, 0, column], np.array(theirs)[:, column])
    assert (ours[..., :2] + ours[..., 2:4] <= size).all()
    assert ours[..., 4].mean() == pytest.approx(0.5, abs=0.03)
    assert abs(np.corrcoef(ours[:, :, 4].T)[0, 1]) < 0.06


@pytest.mark.parametrize(
    ("preset", "hue", "jitter_p", "blur_p", "grey_slot"),
    [("v1", 0.4, 1, 0, 0), ("v2", 0.1, 0.8, 0.5, 4)],
)
def test_color_programs(preset, hue, jitter_p, blur_p, grey_slot):
    torch.manual_seed(0)
    jitter = ColorJitter(0.4, 0.4, 0.4, hue)
    ranges = jitter.brightness, jitter.contrast, jitter.saturation, jitter.hue
    orders, *amounts = zip(*(jitter.get_params(*ranges) for _ in range(SAMPLES)), strict=True)

    programs = plan(preset).programs[:, 1]
    ops, values = (np.delete(half, grey_slot, 1) for half in (programs[:, :5], programs[:, 5:10]))
    active = ops[:, 0] > 0
    for op in range(4):
        assert_same_distribution(values[ops == op + 1], np.array(amounts[op]))
    digits = [64, 16, 4, 1]
    assert_same_distribution((ops[active] - 1) @ digits, torch.stack(orders).numpy() @ digits)

    sigmas = programs[programs[:, 10] > 0, 10]
    shares = active.mean(), (programs[:, grey_slot] > 0).mean(), len(sigmas) / SAMPLES
    assert shares == pytest.approx((jitter_p, 0.2, blur_p), abs=0.03)
    if blur_p:
        assert_same_distribution(sigmas, torch.empty(SAMPLES).uniform_(0.1, 2).numpy())


def test_v3_has_a_recipe_for_each_view():
    blurred, solarised = (plan("v3").programs[..., 10:] > 0).mean(0).T
    assert blurred == pytest.approx([1, 0.1], abs=0.02)
    assert solarised == pytest.approx([0, 0.2], abs=0.02) and solarised[0] == 0


@pytest.mark.parametrize(("vflip_p", "rot90_p"), [(0.3, 0), (0, 0.6), (1, 1)])
def test_flips_and_turns_are_numpys_and_shift_no_other_draw(vflip_p, rot90_p):
    augment = Config().override({"augment": {"vflip_p": vflip_p, "rot90_p": rot90_p}}).augment
    turned = Sampler(count=SAMPLES, batch_size=SAMPLES, groups=two_views(augment)).plan(0)
    assert np.array_equal(turned.programs, plan().programs)
    assert np.array_equal(turned.crops.draws, plan().crops.draws)
    view = torch.arange(12).view(2, 2, 3)
    views = turn(view.expand(SAMPLES, 2, 2, 2, 3), torch.from_numpy(turned.turns)).flatten(0, 1)
    for flip, flip_share in (False, 1 - vflip_p), (True, vflip_p):
        for quarters, turn_share in enumerate([1 - rot90_p, *[rot90_p / 3] * 3]):
            wanted = np.rot90(np.flipud(view) if flip else view, quarters)
            share = (views.numpy() == wanted).all((1, 2, 3)).mean()
            assert share == pytest.approx(flip_share * turn_share, abs=0.02)
