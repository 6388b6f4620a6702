"""Each start-up check against faults that are wrong in kind, at the size of v2's BN groups.

By default a few layers with few channels stand for all. MOCOFAST_FULL_SIZE=1 takes every case of
v2, at two groups of 32 images of 224 px, and also runs the real kernels there.
"""

import os
from dataclasses import replace
from functools import partial

import pytest
import torch

from mocofast import Config
from mocofast.engine.runtime.choices import STAGES, Choices
from mocofast.engine.runtime.hardware import H100
from mocofast.engine.runtime.plan import plan_runtime
from mocofast.engine.training.kernel_calls import training_cases
from mocofast.kernels.check_cases import (
    OPTIMIZER_CASES,
    BatchNormCase,
    FoldCase,
    MuonPackingCase,
    Noise,
    batch_norm,
    fold,
    loss,
    updates,
    views,
)
from mocofast.kernels.comparison import compare
from mocofast.kernels.convolution import weight_gradient
from mocofast.kernels.self_check import find_faults, measure_gaps
from tests.engine.steps import ALONE
from tests.kernels.planted import layers, others
from tests.kernels.planted.layers import Fault
from tests.kernels.planted.outputs import faults_of

FULL_SIZE = bool(os.environ.get("MOCOFAST_FULL_SIZE"))
CPU = torch.device("cpu")
LAYERS = ("batch_norm", "fold")


def cases_of_v2(precision):
    """As an H100 is expected to start, and with all and none of the stages folded."""
    cases = []
    for optimizer in OPTIMIZER_CASES:
        changes = {"train.batch_size": 64, "train.precision": precision, "optim.name": optimizer}
        config = Config.preset("v2").override(changes)
        runtime = plan_runtime(config, ALONE, H100)
        cases += training_cases(config, runtime)
    for stages in (STAGES, ()) if FULL_SIZE else ():
        choices = Choices().with_folded_stages(stages)
        cases += training_cases(config, replace(runtime, choices=choices))
    cases += training_cases(config.override({"data.group_column": "clip"}), runtime)
    queries = 256 if FULL_SIZE else 16
    return [replace(c, queries=queries) if c.kernel == "info_nce" else c for c in cases]


def narrow_fold(dtype, training=True):
    return FoldCase(
        shape=(64, 8, 56, 56), width=16, shortcut_shape=(64, 8, 56, 56), projection_stride=1,
        next_width=8, dtype=dtype, group_size=32, training=training,
    )  # fmt: skip


def chosen_cases():
    if FULL_SIZE:
        return list(dict.fromkeys(cases_of_v2("bf16") + cases_of_v2("fp16")))
    form = {"dtype": torch.bfloat16, "group_size": 32, "consumers": 2}
    return [
        BatchNormCase(shape=(64, 4, 112, 112), shortcut="none", pool=True, **form),
        BatchNormCase(shape=(64, 8, 56, 56), shortcut="projection", pool=False, **form),
        replace(narrow_fold(torch.bfloat16), halve=True),
        *dict.fromkeys(case for case in cases_of_v2("bf16") if case.kernel not in LAYERS),
    ]


CASES = chosen_cases()


def name_of(case):
    values = (v for key, v in vars(case).items() if key not in ("tiles", "synchronised"))
    words = ("x".join(map(str, v)) if isinstance(v, tuple) else str(v) for v in values)
    return "-".join([case.kernel, *words]).replace("torch.", "")


def stand_in(case):
    """Where the case finds its kernel, and the formula that takes its place."""
    if case.kernel in OPTIMIZER_CASES:
        reference_ = getattr(updates, f"{case.kernel}_reference_")
        return updates, f"{case.kernel}_step_", partial(others.update_, reference_)
    module, formula = {
        "batch_norm": (batch_norm, layers.batch_norm_relu),
        "fold": (fold, layers.folded_block_end),
        "info_nce": (loss, others.info_nce_with_top1),
        "color": (views, others.apply_color),
        "crop": (views, others.crop_and_resize),
    }[case.kernel]
    return module, formula.__name__, formula


def catalogue(case):
    """A key encoder's layer takes the forward faults, and a query encoder's all of them."""
    if case.kernel == "batch_norm":
        found = layers.FORWARD + layers.OF_A_SHORTCUT * (case.shortcut != "none")
        if case.consumers:
            found += layers.BACKWARD + layers.OF_A_POOL * case.pool
        return found + layers.OF_TWO_GRADIENTS * (case.consumers == 2)
    if case.kernel == "fold":
        has_next = case.next_width is not None
        found = layers.FORWARD + layers.OF_A_SHORTCUT + layers.OF_THE_NEXT_SUMS * has_next
        backward = layers.BACKWARD + layers.OF_THE_FOLD + layers.OF_TWO_GRADIENTS * has_next
        return found + layers.OF_HALVING * case.halve + backward * case.training
    if case.kernel in OPTIMIZER_CASES:
        taken = others.OF_AN_UPDATE + others.OF_ONE_OPTIMIZER[case.kernel]
        return taken if case.finite else others.OF_A_SKIPPED_UPDATE
    if case.kernel == "info_nce" and case.has_groups:
        return others.OF_GROUPS
    return {"info_nce": others.OF_THE_LOSS, "color": others.OF_COLOR, "crop": others.OF_THE_CROP}[
        case.kernel
    ]


def worst(outputs, expected):
    """The largest error as a multiple of its limit. Above 1, the check fails."""
    gaps = compare(outputs, expected, {})
    return max(gap.size / gap.limit if gap.size == gap.size else torch.inf for gap in gaps)


def is_trained(case):
    return getattr(case, "consumers", 1) and getattr(case, "training", True)


# A key encoder's layer is checked as the forward half of a query encoder's is.
@pytest.mark.parametrize(
    "case", [c for c in CASES if is_trained(c) and not isinstance(c, MuonPackingCase)], ids=name_of
)
def test_every_planted_fault_is_caught(monkeypatch, case):
    def run(fault):
        monkeypatch.setattr(module, name, partial(formula, Fault(fault)))
        return case.run(inputs)

    module, name, formula = stand_in(case)
    inputs = case.make_inputs(Noise(CPU))
    correct = run("")
    expected = case.expect(inputs, correct)
    assert expected.keys() == correct.keys()
    assert worst(correct, expected) <= 1

    found = {}
    for fault in catalogue(case):
        outputs, judged = run(fault), expected
        if case.kernel in LAYERS and not torch.equal(outputs["output"], correct["output"]):
            # What is expected of the others follows the kernel's own ReLU, so it would be stale.
            judged = {n: e for n, e in expected.items() if not ("gradient" in n or "next" in n)}
        found[fault] = worst(outputs, judged)
    for output, values in correct.items():
        for fault, spoil in faults_of(values).items():
            found[f"{output}: {fault}"] = worst({output: spoil(values)}, {output: expected[output]})
    closest = min(found, key=found.get)
    print(f"{name_of(case)}: {len(found)} faults, closest {found[closest]:.1f} limits: {closest}")
    assert {fault: size for fault, size in found.items() if size <= 1} == {}


@pytest.mark.skipif(not FULL_SIZE, reason="set MOCOFAST_FULL_SIZE=1")
@pytest.mark.parametrize("case", CASES if FULL_SIZE else CASES[:1], ids=name_of)
def test_the_real_kernels_pass(device, case, monkeypatch, bf16_rounds_as_on_a_gpu):
    def summed_in_fp32(grad, x, weight, side_stream):
        """As cuDNN does. With no 16-bit instructions, torch adds the images up in 16 bits."""
        return weight_gradient(grad.float(), x.float(), weight.float(), side_stream).to(x.dtype)

    if device == CPU:
        monkeypatch.setattr("mocofast.kernels.fold.layer.weight_gradient", summed_in_fp32)
    gaps = measure_gaps(case, Noise(device))
    print(f"{name_of(case)}: {max(gaps, key=lambda gap: gap.size / (gap.limit or 1e-30))}")
    assert [str(gap) for gap in gaps if not gap.is_allowed] == []


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    "spoil",
    [lambda x: x.roll(1), lambda x: 1.05 * x, lambda x: x.masked_fill(x == 0, 0.01)],
    ids=["shifted", "scaled", "padded with another value"],
)
def test_faults_in_muons_16_bit_batches_are_caught(
    device, monkeypatch, bf16_rounds_as_on_a_gpu, dtype, spoil
):
    assert find_faults([MuonPackingCase(dtype)], device) == {}
    monkeypatch.setattr(updates, "pack", lambda *args, real=updates.pack: spoil(real(*args)))
    assert "is off by" in find_faults([MuonPackingCase(dtype)], device)["muon"]


def test_a_correct_folds_gradients_fit_fp16_at_a_whole_batch(monkeypatch):
    monkeypatch.setattr(fold, "folded_block_end", partial(layers.folded_block_end, Fault()))
    shape = (256, 8, 56, 56)
    case = replace(narrow_fold(torch.float16), shape=shape, shortcut_shape=shape, width=8)
    assert find_faults([case], CPU) == {}


def test_the_folds_check_sees_running_sums_that_are_truncated(monkeypatch):
    def as_tensor_cores(rows_in_a_sum, left, right):
        """They add the products of 16 rows to a running fp32 sum, and round toward zero."""
        left, right = (
            t.double().unflatten(1, (-1, rows_in_a_sum // 16, 16)) for t in (left, right)
        )
        total = 0
        for products in (left.mT @ right).unbind(2):
            total = ((total + products).view(torch.int64) >> 29 << 29).view(torch.float64)
        return total.sum(1).float()

    def variance_gap(rows_in_a_sum):
        monkeypatch.setattr(layers, "outer_products", partial(as_tensor_cores, rows_in_a_sum))
        gaps = measure_gaps(narrow_fold(torch.bfloat16, training=False), Noise(CPU))
        return next(gap for gap in gaps if gap.output == "variance")

    monkeypatch.setattr(fold, "folded_block_end", partial(layers.folded_block_end, Fault()))
    shortest, split, whole = map(variance_gap, (16, 56 * 56, 32 * 56 * 56))
    assert split.is_allowed and split.size > 10 * shortest.size
    assert not whole.is_allowed
