import pytest

from mocofast.kernels.dispatch import INTERPRETED


@pytest.fixture(autouse=True)
def only_without_a_gpu():
    if not INTERPRETED:
        pytest.skip("this machine has a real GPU")
