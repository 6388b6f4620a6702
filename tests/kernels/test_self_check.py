import sysconfig

import pytest
import torch

from mocofast import UsageError
from mocofast.engine.distributed.ranks import Ranks
from mocofast.engine.runtime.hardware import H100
from mocofast.engine.runtime.plan import plan_runtime, without_faulty_kernels
from mocofast.engine.training.kernel_calls import training_cases
from mocofast.kernels import crop, ema, self_check
from mocofast.kernels.check_cases import (
    BatchNormCase,
    CropCase,
    EmaCase,
    FoldCase,
    InfoNceCase,
    Noise,
)
from mocofast.kernels.optim import sgd
from mocofast.kernels.self_check import find_faults, measure_gaps, why_triton_cannot_build
from tests.support import V3, shallow_resnet50, tiny

FOLDED = {"model.arch": "resnet50", "train.fold": "always"}
ONE_GROUP_OF_V2 = BatchNormCase(
    shape=(32, 8, 56, 56), dtype=torch.bfloat16, group_size=32, shortcut="none", pool=False,
    consumers=0, known_splits=784,
)  # fmt: skip
SMALL_FOLD = FoldCase(
    shape=(4, 64, 4, 4), width=64, shortcut_shape=(4, 64, 4, 4), projection_stride=None,
    next_width=64, dtype=torch.float32, group_size=4, training=True,
)  # fmt: skip


def planned(device, changes=None, hardware=H100):
    config = tiny(changes={"train.batch_size": 8, "moco.bn_group_size": 4, **(changes or {})})
    runtime = plan_runtime(config, Ranks(device), hardware)
    return runtime, training_cases(config, runtime), config


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_every_kernel_passes(device, precision):
    _, cases, _ = planned(device, {"train.precision": precision})
    assert find_faults([*cases, EmaCase()], device) == {}


@pytest.mark.parametrize("name", ["lars", "adamw"])
def test_so_do_those_of_v3_on_two_ranks(device, name):
    config = tiny(changes=V3 | {"optim.name": name, "train.batch_size": 4, "moco.bn_group_size": 4})
    cases = training_cases(config, plan_runtime(config, Ranks(device, size=2), H100))
    chosen = [c for c in cases if c.kernel == name or getattr(c, "synchronised", False)]
    assert {case.kernel for case in chosen} == {name, "batch_norm"}
    assert find_faults(chosen if name == "lars" else chosen[-4:], device) == {}


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_the_fold_and_the_layers_after_it_pass(device, monkeypatch, precision):
    shallow_resnet50(monkeypatch)
    _, cases, _ = planned(device, FOLDED | {"train.precision": precision})
    chosen = [c for c in cases if c.kernel == "fold" or getattr(c, "known_splits", None)]
    assert find_faults([c for c in chosen if c.shape[1] <= 128], device) == {}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_smallest_sizes_raise_no_false_alarm(device, dtype):
    form = {"dtype": dtype, "group_size": 2, "pool": False, "consumers": 2}
    cases = [
        BatchNormCase(shape=(4, 512, 1, 1), shortcut="projection", **form),
        FoldCase(
            shape=(16, 64, 1, 1),
            width=64,
            shortcut_shape=(16, 64, 2, 2),
            projection_stride=2,
            next_width=None,
            dtype=dtype,
            group_size=8,
            training=True,
        ),
        InfoNceCase(queries=2, negatives=2, dim=2, dtype=dtype),
        CropCase(8),
    ]
    assert find_faults(cases, device) == {}


def test_one_wrong_tile_is_caught_although_the_norm_allows_it(device, monkeypatch):
    def run_with_fault(self, inputs):
        outputs = run(self, inputs)
        outputs["output"][5, :, 7, 7] = 0
        return outputs

    run = BatchNormCase.run
    monkeypatch.setattr(BatchNormCase, "run", run_with_fault)
    assert "at its worst" in find_faults([ONE_GROUP_OF_V2], device)["batch_norm"]


@pytest.mark.parametrize(
    ("case", "output", "is_caught"),
    [
        (EmaCase(), "key", True),
        (SMALL_FOLD, "input's gradient", True),
        (SMALL_FOLD, "next weight's gradient", False),  # cuDNN need not repeat itself.
    ],
)
def test_one_bit_that_differs_between_two_runs(device, monkeypatch, case, output, is_caught):
    def run_with_race(self, inputs):
        outputs = {name: values.clone() for name, values in first.items()}
        outputs[output].as_strided((1,), (1,)).view(torch.int32).add_(next(flips))
        return outputs

    first, flips = case.run(case.make_inputs(Noise(device))), iter([0, 1])
    monkeypatch.setattr(type(case), "run", run_with_race)
    monkeypatch.setattr(self_check, "INTERPRETED", False)
    failed = [gap[:2] for gap in measure_gaps(case, Noise(device)) if not gap.is_allowed]
    assert failed == [(output, "between two runs")] * is_caught


def test_a_momentum_update_that_is_3_percent_wrong_is_caught(device, monkeypatch):
    launch = ema.launch_ema
    monkeypatch.setattr(ema, "launch_ema", lambda table, m: launch(table, 1 - 0.97 * (1 - m)))
    assert "is off by" in find_faults([EmaCase()], device)["ema"]


@pytest.fixture
def two_broken_kernels(monkeypatch):
    def refuse(*args):
        raise RuntimeError("ptxas failed")

    monkeypatch.setattr(crop, "_crop", refuse)
    monkeypatch.setattr(sgd, "_sgd_step", lambda *args: None)


def check_all_but_batch_norm(runtime, cases, config):
    return without_faulty_kernels(runtime, [c for c in cases if c.kernel != "batch_norm"], config)


def test_auto_replaces_broken_kernels_and_says_so(two_broken_kernels, device):
    runtime = check_all_but_batch_norm(*planned(device))
    assert (runtime.kernels, runtime.optimizer) == ({"info_nce", "batch_norm", "color"}, "torch")
    assert "`crop` FAILED" in runtime.notes[0] and "ptxas failed" in runtime.notes[0]
    assert "`sgd` FAILED" in runtime.notes[1] and "is off by" in runtime.notes[1]


def test_an_explicit_choice_fails(two_broken_kernels, device):
    with pytest.raises(UsageError, match="`crop` FAILED"):
        check_all_but_batch_norm(*planned(device, {"train.kernels": "triton"}))


def test_a_missing_compiler_or_header_is_named(two_broken_kernels, device, monkeypatch, tmp_path):
    monkeypatch.setenv("CC", "no-such-compiler")
    assert "needs a C compiler" in find_faults([CropCase(8)], device)["crop"]
    monkeypatch.setenv("CC", "sh")
    monkeypatch.setattr(sysconfig, "get_path", lambda *args: tmp_path)
    assert "Python.h" in why_triton_cannot_build()
    (tmp_path / "Python.h").touch()
    assert why_triton_cannot_build() is None


def test_known_sums_over_a_whole_group_of_v2_raise_no_false_alarm(device):
    assert find_faults([ONE_GROUP_OF_V2], device) == {}


def test_the_papers_queue_raises_no_false_alarm(device):
    """Where a key is its query's twin, another in the queue would tie with it for the top-1."""
    case = InfoNceCase(queries=256, negatives=65536, dim=128, dtype=torch.bfloat16)
    inputs = case.make_inputs(Noise(device))
    assert (inputs["q"][1::2].float() @ inputs["queue"].float().T).max() < 0.9
    assert find_faults([case], device) == {}
