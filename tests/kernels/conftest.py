import numpy as np
import pytest
import torch
import triton.language as tl

from mocofast.kernels import ema, info_nce, launch


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def device():
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


@pytest.fixture(params=[True, False], ids=["triton", "torch"])
def in_triton(request, monkeypatch):
    """The kernel with the tiles that a GPU uses, and then its torch form."""
    monkeypatch.setattr(launch, "_wide_tiles", False)
    if not request.param:
        for module in (ema, info_nce):  # The public kernels choose for themselves.
            monkeypatch.setattr(module, "triton_by_default", lambda *args: False)
    return request.param


@pytest.fixture
def bf16_rounds_as_on_a_gpu(monkeypatch):
    """Triton's interpreter cuts the low bits off."""

    def convert(data, source, target, rounding):
        if source == tl.bfloat16:
            return (data.astype(np.uint32) << 16).view(np.float32)
        return torch.tensor(data).bfloat16().view(torch.uint16).numpy()

    monkeypatch.setattr("triton.runtime.interpreter._convert_float", convert)
