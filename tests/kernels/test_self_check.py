import sysconfig

import pytest
import torch
from triton.runtime import KernelInterface

from mocofast import UsageError
from mocofast.engine.distributed.ranks import Ranks
from mocofast.engine.runtime.hardware import H100
from mocofast.engine.runtime.plan import plan_runtime, without_faulty_kernels
from mocofast.engine.training.kernel_calls import training_cases
from mocofast.kernels import crop, ema
from mocofast.kernels.check_cases import (
    BatchNormCase,
    CropCase,
    EmaCase,
    FoldCase,
    InfoNceCase,
    Noise,
)
from mocofast.kernels.dispatch import OPTIMIZERS
from mocofast.kernels.optim import sgd
from mocofast.kernels.self_check import find_faults, why_triton_cannot_build
from tests.support import V3, shallow_resnet50, tiny

# Each kernel of a run, its family, and the arguments that it writes.
OUTPUTS = {
    "moments_kernel": ("batch_norm", "partial"),
    "merge_moments_kernel": ("batch_norm", "moments", "scales"),
    "normalize_kernel": ("batch_norm", "y", "gate"),
    "normalize_and_pool_kernel": ("batch_norm", "y", "gate", "winner", "winning_x"),
    "unpool_kernel": ("batch_norm", "x_grad"),
    "sum_grads_kernel": ("batch_norm", "gated", "partial"),
    "merge_grads_kernel": ("batch_norm", "sums", "correction"),
    "input_grad_kernel": ("batch_norm", "x_grad", "totals"),
    "outer_products_kernel": ("fold", "products", "sums"),
    "statistics_kernel": ("fold", "moments", "affine", "r", "mu", "ws"),
    "multiply_kernel": ("fold", "y", "new_gate", "sums", "moment_sums"),
    "weight_gradients_kernel": ("fold", "dw", "dgamma", "e", "of_g"),
    "weighted_gram_kernel": ("fold", "wew"),
    "input_terms_kernel": ("fold", "of_a", "affine"),
    "info_nce_stream_kernel": ("info_nce", "maxima", "exp_sums", "key_sums"),
    "info_nce_merge_kernel": ("info_nce", "scores", "q_grad"),
    "sgd_kernel": ("sgd", "weights", "velocity", "weights_copy", "key", "key_copy"),
    "adamw_kernel": ("adamw", "weights", "exp_avg", "exp_avg_sq", "key", "key_copy"),
    "lars_coefficients_kernel": ("lars", "coefficients"),
    "lars_kernel": ("lars", "weights", "velocity", "key", "weights_copy"),
    "grey_sum_kernel": ("color", "sums"),
    "color_kernel": ("color", "result"),
    "crop_kernel": ("crop", "result"),
}


FOLDED = {"model.arch": "resnet50", "train.fold": "always"}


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


@pytest.mark.parametrize(
    ("kernel", "output"), [(name, out) for name, (_, *outs) in OUTPUTS.items() for out in outs]
)
def test_an_output_that_is_3_percent_wrong_is_caught_in_bf16(device, monkeypatch, kernel, output):
    bind = KernelInterface.__getitem__

    def bind_with_fault(self, grid):
        def run(*args, **constants):
            bind(self, grid)(*args, **constants)
            if self.fn.__name__ == kernel:
                spoil(args[self.arg_names.index(f"{output}_ptr")])

        return run

    def spoil(tensor):
        if tensor is not None and output in ("gate", "new_gate", "winner"):
            tensor[::33] ^= 1 if output == "winner" else 255  # These hold choices, not amounts.
        elif tensor is not None:
            tensor.copy_(tensor * 0.97)

    monkeypatch.setattr(KernelInterface, "__getitem__", bind_with_fault)
    family = OUTPUTS[kernel][0]
    changes = {"train.precision": "bf16"} | (FOLDED if family == "fold" else {})
    changes |= {"optim.name": family} if family in OPTIMIZERS else {}
    shallow_resnet50(monkeypatch)
    cases = [case for case in planned(device, changes)[1] if case.kernel == family]
    assert "is off by" in find_faults(cases, device)[family]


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
    form = {"dtype": torch.bfloat16, "shortcut": "none", "pool": False, "consumers": 0}
    case = BatchNormCase(shape=(32, 8, 56, 56), group_size=32, known_splits=784, **form)
    assert find_faults([case], device) == {}


def test_the_papers_queue_raises_no_false_alarm(device):
    """A query's twin in the queue would tie with its key, and rounding would decide the top-1."""
    case = InfoNceCase(queries=256, negatives=65536, dim=128, dtype=torch.bfloat16)
    inputs = case.make_inputs(Noise(device))
    assert (inputs["q"][1::2].float() @ inputs["queue"].float().T).max() < 0.9
    assert find_faults([case], device) == {}
