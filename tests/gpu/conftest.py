import pytest
import torch

from tests.simulated_gpu.device import simulated_gpu


@pytest.fixture(autouse=True)
def gpu(request):
    """With no GPU, a test that is marked `simulated` runs on the simulated one."""
    if torch.cuda.is_available():
        yield
    elif request.node.get_closest_marker("simulated"):
        with simulated_gpu():
            yield
    else:
        pytest.skip("needs a CUDA GPU")
