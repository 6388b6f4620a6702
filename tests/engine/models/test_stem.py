import pytest
import torch
import torch.nn.functional as F

from mocofast.engine.models.normalize import Normalize
from mocofast.engine.models.stem import convolve_stem


@pytest.mark.parametrize(("layout", "channels"), [("plain", 3), ("padded", 4), ("unshuffled", 16)])
@pytest.mark.parametrize("size", [(10, 14), (2, 2)])
def test_each_layout_gives_the_convolution_and_its_gradient(layout, channels, size):
    torch.manual_seed(0)
    mean, std = torch.rand(2, 3, dtype=torch.float64) + 0.1
    pixels = torch.randint(256, (2, *size, 3), dtype=torch.uint8)
    conv = torch.nn.Conv2d(3, 8, 7, 2, 3, bias=False).double()
    wanted = F.conv2d(((pixels.double() / 255 - mean) / std).movedim(3, 1), conv.weight, None, 2, 3)

    images = Normalize(mean.tolist(), std.tolist(), torch.float64, "cpu", layout)(pixels)
    assert images.shape[1] == channels and images.is_contiguous(memory_format=torch.channels_last)
    found, grad = convolve_stem(images, conv), torch.randn_like(wanted)
    both = [(y, *torch.autograd.grad(y, conv.weight, grad)) for y in (found, wanted)]
    torch.testing.assert_close(*both, rtol=0, atol=1e-12)
