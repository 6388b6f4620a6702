from dataclasses import replace

import pytest
import torch

from mocofast import pretrain
from mocofast.engine.distributed.ranks import Ranks
from mocofast.engine.runtime.plan import Runtime, with_cpp_batch_norm
from mocofast.engine.training.startup_check import checked_runtime
from mocofast.kernels.batch_norm import layer
from mocofast.kernels.batch_norm.cpu.library import load_library
from tests.engine.steps import ALONE
from tests.support import assert_same_training, tiny


@pytest.mark.parametrize(
    ("changes", "ranks", "used", "note"),
    [
        ({}, 1, True, None),
        ({"train.precision": "bf16"}, 2, True, None),
        ({"train.kernels": "torch"}, 1, False, None),
        ({"train.precision": "fp16"}, 1, False, "only bf16 and fp32"),
        ({"moco.bn_group_size": 16}, 2, False, "cannot span the ranks"),
    ],
    ids=str,
)
def test_where_the_kernel_is_chosen(changes, ranks, used, note):
    runtime = checked_runtime(tiny(changes=changes), replace(ALONE, size=ranks))
    assert runtime.cpp_batch_norm == used
    assert runtime.describe()["kernels"] == ("C++ (batch_norm)" if used else "torch")
    assert [note in each for each in runtime.notes if "C++" in each] == ([True] if note else [])


def test_one_rank_without_the_kernel_takes_it_from_all(monkeypatch):
    monkeypatch.setattr(Ranks, "gather_objects", lambda _, own: [own, "there is no compiler"])
    runtime = with_cpp_batch_norm(Runtime(ALONE, torch.float32), tiny())
    assert not runtime.cpp_batch_norm and "there is no compiler" in runtime.notes[0]


@pytest.mark.skipif(torch.cuda.is_available(), reason="the job would take the GPU")
def test_without_a_compiler_the_job_says_so_and_trains_alike(
    images, tmp_path, three_steps, monkeypatch, capfd
):
    capfd.readouterr()
    with monkeypatch.context() as only_cpp:
        only_cpp.delattr(layer, "batch_norm_relu_reference")
        pretrain(tiny(images, tmp_path / "cpp", three_steps))
    assert "C++ (batch_norm)" in capfd.readouterr().err

    monkeypatch.setenv("CXX", "no-such-compiler")
    load_library.cache_clear()
    pretrain(tiny(images, tmp_path / "torch", three_steps))
    assert "no-such-compiler" in capfd.readouterr().err
    pretrain(tiny(images, tmp_path / "start", three_steps | {"train.stop_at_step": 0}))
    assert_same_training(tmp_path / "cpp", tmp_path / "torch", tmp_path / "start")
