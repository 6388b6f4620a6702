import pytest
import torch

from mocofast.kernels import launch
from mocofast.kernels.dispatch import KERNELS, triton_for


@pytest.fixture(autouse=True)
def kernel_choice():
    """Leave the choice to the library, as in a user's own loop."""
    torch.manual_seed(0)


@pytest.fixture
def device():
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


@pytest.fixture(params=["triton", "definition"])
def either(request, monkeypatch):
    """The kernel with the tiles that a GPU uses, and then its definition."""
    monkeypatch.setattr(launch, "_wide_tiles", False)
    with triton_for(KERNELS if request.param == "triton" else []):
        yield request.param
