"""Large JPEGs, which are decoded smaller than they are."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

from mocofast.data.backends import backend
from mocofast.data.backends.choice import choose_loader
from mocofast.data.config import AugmentConfig, DataConfig
from mocofast.data.index.cache import open_index
from mocofast.data.loader import Loader
from mocofast.data.sampling.sampler import Sampler
from tests.support import mean_error, picture, two_views
from tests.torchvision_views import crop

PLAIN = AugmentConfig(jitter_p=0, grey_p=0, blur_p=0)


def load(folder, size, in_cpp=True):
    chosen = choose_loader(DataConfig(backend="cpu"), torch.device("cpu"))
    plan = Sampler(count=1, batch_size=1, groups=two_views(PLAIN, size)).plan(0)
    return plan, Loader(open_index(folder), replace(chosen, in_cpp=in_cpp)).load(plan)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_their_views_are_those_of_the_whole_picture(tmp_path, monkeypatch, orientation):
    """The sides are one past a whole block, and the stripes show any shift."""
    y, x = np.mgrid[:601, :801]
    pixels = picture(0, 601, 801) // 2 + (64 + 30 * (np.sin(x / 9) + np.sin(y / 9)))[..., None]
    (exif := Image.Exif())[0x0112] = orientation
    Image.fromarray(pixels.astype(np.uint8)).save(tmp_path / "0.jpg", exif=exif, quality=90)
    whole = np.array(ImageOps.exif_transpose(Image.open(tmp_path / "0.jpg")))
    pictures, read = [], backend.read_picture
    monkeypatch.setattr(
        backend, "read_picture", lambda *a: pictures.append(read(*a)) or pictures[-1]
    )
    for size in (24, 48, 100, 300):
        plan, views = load(tmp_path, size, in_cpp=orientation > 1)
        (boxes,) = plan.crops.boxes(slice(None), np.array([whole.shape[:2]]))
        assert mean_error(views.pixels[0], [crop(whole, box, size) for box in boxes]) < 1
    assert [each.reduction and each.reduction.factor for each in pictures] == [8, 4, 2, None]


def test_a_large_jpeg_that_is_cut_short_is_still_unusable(tmp_path):
    for name in "01":
        Image.fromarray(picture(0, 600, 800)).save(tmp_path / f"{name}.jpg")
    (tmp_path / "0.jpg").write_bytes((tmp_path / "0.jpg").read_bytes()[:-3000])
    assert {each.path for each in load(tmp_path, 24)[1].unusable} == {str(tmp_path / "0.jpg")}
