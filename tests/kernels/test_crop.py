import numpy as np
import pytest
import torch
from PIL import Image

from mocofast.data.backends.backend import crop_windows, interleaved_strides
from mocofast.kernels.check_cases import CropCase
from mocofast.kernels.crop import crop_and_resize
from mocofast.kernels.self_check import find_faults
from tests.support import picture
from tests.torchvision_views import crop

SIZES = np.array([[90, 70], [1, 1], [9, 200], [24, 24]])
BOXES = np.array([[5, 3, 80, 61, 1], [0, 0, 1, 1, 0], [2, 50, 7, 150, 0], [0, 0, 24, 24, 1]])


@pytest.mark.parametrize("planar", [False, True])
def test_differently_sized_images_match_torchvision(in_triton, device, planar):
    images = [torch.randint(256, (*size, 3), dtype=torch.uint8) for size in SIZES]
    strides = interleaved_strides(SIZES)
    if planar:
        strides = np.array([[height * width, width, 1] for height, width in SIZES])
    pixels = torch.cat([(i.permute(2, 0, 1) if planar else i).flatten() for i in images])
    counts = 3 * SIZES.prod(1)
    windows = torch.from_numpy(crop_windows(BOXES[:, None], counts.cumsum() - counts, strides))
    views = crop_and_resize(pixels.to(device), windows[:, 0].to(device), 24, in_triton).cpu()
    for view, image, box in zip(views, images, BOXES, strict=True):
        assert (view.int() - crop(image, box, 24).int()).abs().max() <= 1
    assert torch.equal(views[3], images[3].flip(1))


@pytest.mark.parametrize(
    "box", [(5, 3, 80, 61, 0), (20, 30, 11, 17, 0)], ids=["shrunk", "enlarged"]
)
def test_bicubic_views_match_pillows(in_triton, device, box):
    image, sizes = picture(0, 90, 70) // 2 + 32, np.array([[90, 70]])
    image[25:28] += 60  # Edges at which a cubic overshoots, though not past white.
    windows = crop_windows(np.array([[box]]), np.zeros(1, np.int64), interleaved_strides(sizes))
    inputs = torch.from_numpy(image).flatten().to(device), torch.from_numpy(windows[0]).to(device)
    top, left, height, width, _ = box
    part = Image.fromarray(image[top : top + height, left : left + width])
    wanted = np.asarray(part.resize((24, 24), Image.Resampling.BICUBIC), int)
    cubic, linear = (
        crop_and_resize(*inputs, 24, in_triton, b)[0].cpu().numpy() for b in (True, False)
    )
    assert abs(cubic - wanted).max() <= 1 and abs(linear - wanted).max() > 4


def test_a_cubics_overshoot_does_not_wrap_around(in_triton, device):
    image = torch.zeros(8, 8, 3, dtype=torch.uint8)
    image[:, 4:] = 255
    window = torch.tensor([[0, 1, 24, 3, 8, 8, 0]])
    view = crop_and_resize(image.flatten().to(device), window.to(device), 32, in_triton, True)[0]
    assert view[:, :14].max() == 0 and view[:, 18:].min() == 255


@pytest.mark.parametrize("channels", [1, 2, 4, 13, 16])
def test_each_band_is_cropped_as_it_would_be_alone(in_triton, device, channels):
    image = torch.randint(256, (90, 70, channels), dtype=torch.uint8)
    strides = interleaved_strides(SIZES[:1], channels)
    windows = torch.from_numpy(crop_windows(BOXES[:1, None], np.zeros(1, np.int64), strides)[0])
    inputs = image.flatten().to(device), windows.to(device)
    (view,) = crop_and_resize(*inputs, 24, in_triton, channels=channels).cpu()
    alone = torch.cat([crop(band, BOXES[0], 24) for band in image.split(1, dim=2)], dim=2)
    assert (view.int() - alone.int()).abs().max() <= 1


@pytest.mark.parametrize("size", [48, 112])
def test_the_start_up_check_accepts_a_bicubic_enlargement_that_overshoots(size):
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    assert find_faults([CropCase(size, bicubic=True)], device) == {}
