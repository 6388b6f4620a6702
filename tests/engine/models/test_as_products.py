import pytest
import torch
from torch import nn

from mocofast.engine.models.as_products import convolve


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


@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("size", [(1, 1), (4, 4), (7, 5)])
def test_a_wide_1_by_1_convolution_in_bf16_matches_float64(size, stride):
    torch.manual_seed(0)
    conv = nn.Conv2d(260, 24, 1, stride, bias=False).bfloat16()
    x = torch.randn(3, 260, *size).to(torch.bfloat16, memory_format=torch.channels_last)
    inputs = x.requires_grad_(), conv.weight
    ours = convolve(x, conv)
    expected = torch.conv2d(x.double(), conv.weight.double(), stride=stride)
    upstream = torch.randn_like(ours)

    found = ours, *torch.autograd.grad(ours, inputs, upstream)
    wanted = expected, *torch.autograd.grad(expected, inputs, upstream.double())
    for actual, values in zip(found, wanted, strict=True):
        torch.testing.assert_close(actual.double(), values.double(), rtol=2**-7, atol=1e-5)
    assert "Convolution" not in ours.grad_fn.name()
    assert ours.is_contiguous(memory_format=torch.channels_last)
