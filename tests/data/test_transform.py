"""The user's own augmentation in the loader: where it applies, its seeds, and its mistakes."""

import random
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pytest
import torch
from torchvision.transforms import v2

from mocofast import UsageError
from mocofast.base.own_code import trusting
from mocofast.data.backends.choice import choose_loader
from mocofast.data.config import AugmentConfig, DataConfig
from mocofast.data.index.cache import open_index
from mocofast.data.loader import Loader
from mocofast.data.sampling.sampler import Sampler, centre_crop_plan
from mocofast.data.sampling.views import ViewGroup
from mocofast.data.transform import try_transform

CPU = torch.device("cpu")


def sampler(name="", **keys):
    recipe = AugmentConfig(transform=name, rot90_p=0.5)
    groups = (
        ViewGroup(name="large", size=24, recipe=recipe),
        ViewGroup(name="small", count=3, size=16, recipe=recipe),
    )
    return Sampler(count=100, batch_size=4, groups=groups, **keys)


def loader_of(images, workers=0):
    return Loader(open_index(images), choose_loader(DataConfig(workers=workers), CPU))


def mark(view):
    """In place, and different along each axis."""
    view[0, :3, :5] = 7
    return view


def write_draws(view):
    """Three bytes from each global generator go to the start of a row."""
    view[0, 0, :3] = torch.randint(256, (3,))
    view[0, 1, :3] = torch.tensor(list(random.randbytes(3)))
    view[0, 2, :3] = torch.from_numpy(np.random.randint(256, size=3))
    return view


def draws_in(views):
    """`[images, views, generators, 3]`."""
    return torch.cat([pixels[:, :, :3, :3, 0] for pixels in views.groups.values()], dim=1)


def test_it_comes_after_ours_in_every_group_on_every_backend(open_loader, images):
    loader = open_loader(images, workers=1)
    with trusting(None, mark) as name:
        (found,) = loader.stream(sampler(name).plan, [3])
        centre = loader.load(centre_crop_plan(range(4), 1.0, 24)).pixels
    for group, wanted in loader.load(sampler().plan(3)).groups.items():
        wanted[:, :, :3, :5, 0] = 7
        assert torch.equal(found.groups[group], wanted)
    assert not (centre[:, :, :3, :5, 0] == 7).all()


def test_its_draws_depend_on_seed_step_position_and_view_alone(images):
    with trusting(None, write_draws) as name:

        def draws(step, workers=0, **keys):
            *_, last = loader_of(images, workers).stream(sampler(name, **keys).plan, step)
            return draws_in(last)

        whole = draws([5])
        assert torch.equal(draws(range(6), workers=2), whole)
        assert torch.equal(torch.cat([draws([5], rank=r, ranks=2) for r in (0, 1)]), whole)
        each = torch.cat([whole, draws([6]), draws([5], seed=1)]).flatten(0, 2)
    assert len(each.unique(dim=0)) == len(each) == 3 * 4 * 5 * 3


def test_a_view_from_a_partner_image_has_the_same_draws(images, tmp_path):
    files = sorted(path for path in images.glob("**/*") if path.is_file())
    lines = (f"{file},{number // 4}" for number, file in enumerate(files))
    (tmp_path / "list.csv").write_text("\n".join(["path,patient", *lines]))
    index = open_index(tmp_path / "list.csv", DataConfig(group_column="patient"))
    loader = Loader(index, choose_loader(DataConfig(), CPU))
    with trusting(None, write_draws) as name:
        alone = replace(sampler(name), groups=sampler(name).groups[:1])
        paired = replace(alone, partners=index.groups)
        assert torch.equal(*(draws_in(loader.load(each.plan(0))) for each in (alone, paired)))


@pytest.mark.parametrize("fails", [False, True])
def test_the_callers_generators_and_threads_are_left_as_they_were(images, fails):
    def next_draws(meanwhile):
        torch.manual_seed(1), random.seed(1), np.random.seed(1)
        meanwhile()
        return torch.rand(1).item(), random.random(), np.random.rand(), torch.get_num_threads()

    def transform(view):
        threads.add(torch.get_num_threads())
        return None if fails else write_draws(view)

    def load():
        with trusting(None, transform) as name, suppress(UsageError):
            loader_of(images).load(sampler(name).plan(0))

    threads = set()
    torch.set_num_threads(2)
    try:
        assert next_draws(load) == next_draws(lambda: None) and threads == {1}
    finally:
        torch.set_num_threads(1)


@pytest.mark.parametrize(
    ("transform", "cause"),
    [
        (v2.ToDtype(torch.float32), "python:ToDtype returns a float32 tensor [3, 24, 24]"),
        (v2.CenterCrop(8), "python:CenterCrop returns a uint8 tensor [3, 8, 8]"),
        (v2.Grayscale(), "python:Grayscale returns a uint8 tensor [1, 24, 24]"),
        (v2.ToPILImage(), "python:ToPILImage returns an object of type Image"),
        (lambda view: view.numpy(), "returns an object of type ndarray"),
        (lambda view: None, "returns an object of type NoneType"),
        (v2.Normalize([0.5], [0.5]), "python:Normalize fails on a uint8 tensor [3, 24, 24]"),
        ([v2.RandomErasing()], "'list' object is not callable"),
        (lambda view, own=random.Random(0): view // own.randint(1, 9), "for the same seeds"),  # noqa: B008
    ],
)
def test_the_trial_names_the_function_and_its_mistake(transform, cause):
    with trusting(None, transform) as name, pytest.raises(UsageError) as error:
        try_transform(name, 24, 3)
    assert cause in str(error.value)


def test_a_mistake_in_a_worker_reaches_the_caller(images):
    with trusting(None, v2.CenterCrop(8)) as name, pytest.raises(UsageError, match="CenterCrop"):
        list(loader_of(images, workers=1).stream(sampler(name).plan, range(2)))
