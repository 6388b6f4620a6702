import numpy as np
import pytest
import torch

from mocofast.data.backends.backend import crop_windows, interleaved_strides
from mocofast.kernels.crop import crop_and_resize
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
    views = crop_and_resize(pixels.to(device), windows.to(device), 24, in_triton).cpu()
    for view, image, box in zip(views, images, BOXES, strict=True):
        assert (view.int() - crop(image, box, 24).int()).abs().max() <= 1
    assert torch.equal(views[3], images[3].flip(1))
