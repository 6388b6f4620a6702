import pytest
import torch
from torch import nn

from mocofast.engine.models.small_maps import convolve


@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("size", [(1, 1), (1, 2), (2, 1), (2, 2), (2, 3), (3, 3)])
def test_it_is_torchs_convolution_with_its_gradients(size, stride):
    torch.manual_seed(0)
    conv = nn.Conv2d(5, 7, 3, stride, padding=1, bias=False).double()
    x = torch.randn(3, 5, *size, dtype=torch.float64, requires_grad=True)
    ours, expected = convolve(x, conv), conv(x)
    upstream = torch.randn_like(expected)

    torch.testing.assert_close(ours, expected, rtol=0, atol=1e-12)
    torch.testing.assert_close(
        torch.autograd.grad(ours, (x, conv.weight), upstream),
        torch.autograd.grad(expected, (x, conv.weight), upstream),
        rtol=0,
        atol=1e-12,
    )
    assert ("Convolution" in ours.grad_fn.name()) == (max(size) > 2)
