import pytest
import torch

from mocofast.kernels.dispatch import KERNELS, triton_for
from tests.simulated_gpu.device import simulated_gpu


@pytest.fixture(autouse=True)
def kernel_choice(request):
    """With no GPU, a test that is marked `simulated` runs on the simulated one."""
    if torch.cuda.is_available():
        with triton_for(KERNELS):
            yield
    elif request.node.get_closest_marker("simulated"):
        with simulated_gpu(), triton_for([]):
            yield
    else:
        pytest.skip("needs a CUDA GPU")
