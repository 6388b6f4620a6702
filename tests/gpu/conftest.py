import pytest
import torch

from mocofast.kernels.dispatch import KERNELS, triton_for


@pytest.fixture(autouse=True)
def kernel_choice():
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")
    with triton_for(KERNELS):
        yield
