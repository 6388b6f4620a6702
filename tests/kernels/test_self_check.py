import pytest
import torch

from mocofast import UsageError
from mocofast.engine.ranks import Ranks
from mocofast.engine.runtime import checked_kernels
from mocofast.kernels import crop, sgd
from mocofast.kernels.dispatch import KERNELS
from mocofast.kernels.self_check import find_faults


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_every_kernel_passes(device, dtype):
    assert find_faults(KERNELS, device, dtype) == {}


@pytest.fixture
def two_broken_kernels(monkeypatch):
    def refuse(*args):
        raise RuntimeError("ptxas failed")

    monkeypatch.setattr(crop, "_crop", refuse)
    monkeypatch.setattr(sgd, "_sgd_step", lambda *args: None)


def test_auto_replaces_broken_kernels_and_says_so(two_broken_kernels, device):
    notes = []
    kernels = checked_kernels("auto", torch.float32, Ranks(device), notes)
    assert kernels == {"info_nce", "batch_norm", "color"}
    assert "`crop` FAILED" in notes[0] and "ptxas failed" in notes[0]
    assert "`sgd` FAILED" in notes[1] and "differs from its definition" in notes[1]


def test_an_explicit_choice_fails(two_broken_kernels, device):
    with pytest.raises(UsageError, match="`crop` FAILED"):
        checked_kernels("triton", torch.float32, Ranks(device), [])
