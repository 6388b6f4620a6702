"""`passes.cpp`, built for one dtype."""

import ctypes
from functools import cache
from pathlib import Path

import torch

from mocofast.kernels import cpp

SOURCE = Path(__file__).with_name("passes.cpp")
DTYPES = {torch.bfloat16: ["-DBFLOAT16"], torch.float32: []}


@cache
def load_library(dtype: torch.dtype) -> ctypes.CDLL:
    """With GCC, OpenMP's threads are those that torch already has."""
    return cpp.load_library(SOURCE, "batch-norm", ["-fopenmp", *DTYPES[dtype]])
