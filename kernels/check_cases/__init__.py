"""The cases for the kernels' start-up check: each is one kernel call and its expected result.

A case has random inputs, and computes what to expect in plain torch, in fp32 or wider. Triton
compiles a kernel anew for each dtype, absent argument and class of size. So a case has the sizes
and the form of a call that a run really makes, and launches the same compiled variants.
"""

from mocofast.kernels.check_cases.batch_norm import BatchNormCase
from mocofast.kernels.check_cases.case import Case, Noise, untuned_convolutions
from mocofast.kernels.check_cases.fold import FoldCase
from mocofast.kernels.check_cases.loss import InfoNceCase
from mocofast.kernels.check_cases.updates import OPTIMIZER_CASES, EmaCase, MuonPackingCase
from mocofast.kernels.check_cases.views import ColorCase, CropCase

__all__ = [
    "OPTIMIZER_CASES",
    "BatchNormCase",
    "Case",
    "ColorCase",
    "CropCase",
    "EmaCase",
    "FoldCase",
    "InfoNceCase",
    "MuonPackingCase",
    "Noise",
    "untuned_convolutions",
]
