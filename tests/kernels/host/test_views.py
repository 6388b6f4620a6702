import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from mocofast.data.backends.choice import choose_loader
from mocofast.data.config import AugmentConfig, DataConfig
from mocofast.data.sampling.augment import COLOR_DRAWS, color_programs
from mocofast.data.sampling.views import suited_to
from mocofast.kernels import cpp
from mocofast.kernels.host import views
from mocofast.kernels.host.self_check import why_views_cannot_run_in_cpp
from mocofast.kernels.host.views import color_in_cpp, crop_in_cpp
from tests.kernels.test_color import recolor_bands
from tests.torchvision_views import crop, recolor

SEEDED = settings(derandomize=True, deadline=None, max_examples=60)
SIDES = st.integers(1, 70) | st.integers(200, 600)


@SEEDED
@given(SIDES, SIDES, st.integers(8, 40), st.sampled_from([1, 2, 3, 4, 13]), *[st.booleans()] * 3)
def test_a_crop_is_torchvisions_bit_for_bit(height, width, size, channels, planar, flip, bicubic):
    generator, shape = torch.Generator().manual_seed(size), (height + 3, width + 2, channels)
    image = torch.randint(256, shape, dtype=torch.uint8, generator=generator)
    stored = image.permute(2, 0, 1).contiguous().permute(1, 2, 0) if planar else image
    rows, columns, across = stored.stride()
    window = torch.tensor([[3 * rows + 2 * columns, across, rows, columns, height, width, flip]])
    flat = stored.as_strided((stored.numel(),), (1,))
    (view,) = crop_in_cpp(flat, window, size, bicubic, channels)
    assert view.equal(crop(image, (3, 2, height, width, flip), size, bicubic))


@SEEDED
@given(st.integers(8, 40), st.integers(8, 40), st.sampled_from([1, 3, 3, 13]), st.booleans())
def test_a_colour_program_is_torchvisions_in_float64(height, width, channels, grey_first):
    rng = np.random.default_rng(height * width)
    recipe = AugmentConfig(grey_first=grey_first, hue=0.5, brightness=0.9, second_solarize_p=0.3)
    programs = color_programs(rng.random((3, COLOR_DRAWS)), suited_to(channels, recipe), view=1)
    images = torch.from_numpy(rng.integers(0, 256, (3, height, width, channels), np.uint8))
    found = color_in_cpp(images, torch.from_numpy(programs))
    for view, image, program in zip(found, images, programs, strict=True):
        wanted = (
            255 * recolor(image.double() / 255, program)
            if channels == 3
            else recolor_bands(image, program)
        )
        assert (view - wanted).abs().max() < 0.6


@pytest.mark.parametrize(
    "window", [(0, 1, 12, 3, 4, 5, 0), (-1, 1, 12, 3, 2, 2, 0), (0, 1, 12, 3, 0, 2, 0)]
)
def test_a_window_outside_the_pixels_is_refused(window):
    with pytest.raises(ValueError, match="outside"):
        crop_in_cpp(torch.zeros(48, dtype=torch.uint8), torch.tensor([window]), 8, False, 3)


@pytest.fixture
def afresh():
    caches = views._library, why_views_cannot_run_in_cpp
    for cache in caches:
        cache.cache_clear()
    yield
    for cache in caches:
        cache.cache_clear()


@pytest.mark.parametrize(
    ("right", "wrong"), [("flip ?", "0 ?"), ("mean = mean_grey()", "mean = 0.0f")]
)
def test_a_wrong_build_is_not_used(right, wrong, tmp_path, monkeypatch, afresh):
    (source := tmp_path / "views.cpp").write_text(views._SOURCE.read_text().replace(right, wrong))
    monkeypatch.setattr(views, "_SOURCE", source)
    monkeypatch.setattr(cpp, "_FLAGS", [*cpp._FLAGS, "-O0"])
    chosen = choose_loader(DataConfig(), torch.device("cpu"))
    assert not chosen.in_cpp and "levels of 255, where 1 is allowed" in chosen.notes[0]
