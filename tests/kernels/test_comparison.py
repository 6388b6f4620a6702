import math

import pytest
import torch

from mocofast.kernels.check_cases.batch_norm import CppBatchNormCase
from mocofast.kernels.comparison import Fault, Gap, first_fault
from mocofast.kernels.self_check import why_cpp_cannot_run


def gaps_of(*sizes):
    for number, size in enumerate(sizes):
        if isinstance(size, Exception):
            raise size
        yield Gap(f"output {number}", "in norm", size, 1.0)


@pytest.mark.parametrize(
    ("sizes", "reason"),
    [
        ((0.0, 1.0), None),
        ((0.5, 2.0, 3.0), "its output 1 is off by 2.0e+00 in norm, where 1 is allowed"),
        ((math.nan,), "its output 0 is off by nan in norm, where 1 is allowed"),
        ((0.5, RuntimeError("ptxas failed")), "RuntimeError: ptxas failed"),
        ((Fault("there is no compiler"),), "there is no compiler"),
    ],
)
def test_the_first_fault_is_named(sizes, reason):
    assert first_fault(gaps_of, *sizes) == reason


def test_running_out_of_memory_is_no_fault_of_the_fast_path():
    with pytest.raises(torch.OutOfMemoryError):
        first_fault(gaps_of, torch.OutOfMemoryError())


@pytest.mark.parametrize("output", ["output", "variance", "input's gradient", "scale's gradient"])
def test_the_cpp_layer_is_held_to_a_tenth_of_tritons_error_in_fp32(monkeypatch, output):
    def run_with_fault(self, inputs):
        outputs = run(self, inputs)
        return outputs | {output: outputs[output] * (1 + 2e-5)}

    run = CppBatchNormCase.run
    assert why_cpp_cannot_run(torch.float32) is None
    monkeypatch.setattr(CppBatchNormCase, "run", run_with_fault)
    assert why_cpp_cannot_run(torch.float32).startswith(f"its {output} is off by 2.0e-05")
