"""The loader of the C++ BatchNorm code in `passes.cpp`, which is compiled once for each dtype."""

import ctypes
from functools import cache
from pathlib import Path

import torch

from mocofast.kernels import cpp

SOURCE = Path(__file__).with_name("passes.cpp")
DTYPES = {torch.bfloat16: ["-DBFLOAT16"], torch.float32: []}


@cache
def load_library(dtype: torch.dtype) -> ctypes.CDLL:
    """Return the C++ BatchNorm library for `dtype`, compiling it first if it is not cached.

    When it is built with GCC, the library shares the OpenMP threads that torch already has.
    """
    return cpp.load_library(SOURCE, "batch-norm", ["-fopenmp", *DTYPES[dtype]])
