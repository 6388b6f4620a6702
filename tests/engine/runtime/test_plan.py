import pytest
import torch

from mocofast import Config, UsageError
from mocofast.engine.runtime.hardware import H100, Hardware
from mocofast.engine.runtime.plan import plan_runtime
from tests.engine.steps import ALONE
from tests.kernels.test_self_check import planned


@pytest.mark.parametrize(
    ("changes", "stages", "noted"),
    [
        ({}, (1, 2, 3), False),
        ({"train.batch_size": 32}, (1, 2), False),
        ({"train.precision": "fp32"}, (), False),
        ({"train.kernels": "torch"}, (), False),
        ({"train.fold": "never"}, (), False),
        ({"train.fold": "always"}, (1, 2, 3, 4), False),
        ({"train.fold": "always", "model.arch": "resnet34"}, (), True),
        ({"train.fold": "always", "data.image_size": 32, "moco.bn_group_size": 2}, (1, 2, 3), True),
    ],
    ids=str,
)
def test_the_stages_that_are_folded_before_any_tuning(changes, stages, noted):
    runtime = plan_runtime(Config().override(changes), ALONE, H100)
    assert runtime.choices.folded_stages == stages
    assert any("can be folded" in note for note in runtime.notes) == noted


def test_before_ampere_the_matrix_kernels_give_way_to_torch():
    device = torch.device("cpu")
    t4 = Hardware(is_gpu=True, has_fast_bf16=False, capability=(7, 5))
    runtime, _, _ = planned(device, {"train.precision": "auto"}, t4)
    assert (runtime.kernels, runtime.dtype) == ({"batch_norm", "sgd", "crop"}, torch.float16)
    assert sum("needs sm_80" in note for note in runtime.notes) == 2
    with pytest.raises(UsageError, match="needs sm_80"):
        planned(device, {"train.kernels": "triton"}, t4)
