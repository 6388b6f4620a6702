"""Compiling a C++ file for this processor, into the cache. It needs no header of torch's."""

import ctypes
import hashlib
import os
import platform
import shlex
import subprocess
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from mocofast.base.files import cache_folder
from mocofast.kernels.comparison import Fault

# No flag may assume away a NaN.
_FLAGS = ["-std=c++17", "-O3", "-march=native", "-fno-trapping-math", "-fno-math-errno"]
if platform.machine() == "x86_64":
    _FLAGS.append("-mprefer-vector-width=512")


def load_library(source: Path, name: str, flags: list[str]) -> ctypes.CDLL:
    command = [*shlex.split(os.environ.get("CXX") or "c++"), *_FLAGS, *flags]
    # The macros name the compiler's version and each instruction set that it may use here,
    # so nodes with different processors can share a cache.
    macros = _run([*command, "-dM", "-E", "-x", "c++", os.devnull])
    key = repr((command, sorted(macros.splitlines()), source.read_bytes()))
    file = cache_folder() / f"{name}-{hashlib.sha256(key.encode()).hexdigest()[:32]}.so"
    try:
        if not file.exists():
            _build(command, source, file)
        return ctypes.CDLL(str(file))
    except OSError as error:
        raise Fault(f"{error}. Clear that cache, or set XDG_CACHE_HOME") from error


def _build(command: list[str], source: Path, file: Path) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=file.parent) as scratch:
        built = Path(scratch, file.name)
        _run([*command, "-shared", "-fPIC", str(source), "-o", str(built)])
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
        raise Fault(f"there is no compiler `{command[0]}`. Install g++, or set CXX") from error
    if done.returncode:
        raise Fault(f"`{command[0]}` failed: {done.stderr.strip()[:300]}")
    return done.stdout
