import pytest
import torch

from mocofast import UsageError
from mocofast.engine.runtime.hardware import Hardware
from tests.kernels.test_self_check import planned


def test_before_ampere_the_matrix_kernels_give_way_to_torch():
    device = torch.device("cpu")
    t4 = Hardware(is_gpu=True, has_fast_bf16=False, capability=(7, 5))
    runtime, _, _ = planned(device, {"train.precision": "auto"}, t4)
    assert (runtime.kernels, runtime.dtype) == ({"batch_norm", "sgd", "crop"}, torch.float16)
    assert sum("needs sm_80" in note for note in runtime.notes) == 2
    with pytest.raises(UsageError, match="needs sm_80"):
        planned(device, {"train.kernels": "triton"}, t4)
