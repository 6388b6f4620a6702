"""Compiling `passes.cpp` for this processor, into the cache. It needs no header of torch's."""

import ctypes
import hashlib
import os
import platform
import shlex
import subprocess
from contextlib import suppress
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from mocofast.files import cache_folder

SOURCE = Path(__file__).with_name("passes.cpp")
DTYPES = {torch.bfloat16: ["-DBFLOAT16"], torch.float32: []}
# With GCC, OpenMP's threads are those that torch already has. No flag may assume away a NaN.
_FLAGS = ["-std=c++17", "-O3", "-march=native", "-fopenmp", "-fno-trapping-math", "-fno-math-errno"]
if platform.machine() == "x86_64":
    _FLAGS.append("-mprefer-vector-width=512")


class BuildError(Exception):
    pass


@cache
def load_library(dtype: torch.dtype) -> ctypes.CDLL:
    command = [*shlex.split(os.environ.get("CXX") or "c++"), *_FLAGS, *DTYPES[dtype]]
    # The macros name the compiler's version and each instruction set that it may use here,
    # so nodes with different processors can share a cache.
    macros = _run([*command, "-dM", "-E", "-x", "c++", os.devnull])
    key = repr((command, sorted(macros.splitlines()), SOURCE.read_bytes()))
    file = cache_folder() / f"batch-norm-{hashlib.sha256(key.encode()).hexdigest()[:32]}.so"
    try:
        if not file.exists():
            _build(command, file)
        return ctypes.CDLL(str(file))
    except OSError as error:
        raise BuildError(f"{error}. Clear that cache, or set XDG_CACHE_HOME") from error


def _build(command: list[str], file: Path) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=file.parent) as scratch:
        built = Path(scratch, file.name)
        _run([*command, "-shared", "-fPIC", str(SOURCE), "-o", str(built)])
        # The first rank to finish wins. A rename would take away a file that another has loaded.
        with suppress(FileExistsError):
            file.hardlink_to(built)


def _run(command: list[str]) -> str:
    try:
        # In its own session, or a signal that asks the run to stop would change its kernels.
        done = subprocess.run(
            command, capture_output=True, text=True, errors="replace", start_new_session=True
        )
    except OSError as error:
        raise BuildError(f"there is no compiler `{command[0]}`. Install g++, or set CXX") from error
    if done.returncode:
        raise BuildError(f"`{command[0]}` failed: {done.stderr.strip()[:300]}")
    return done.stdout
