"""Compilation of a C++ file into a cached shared library for this CPU, loaded with ctypes.

None of torch's headers are needed.
"""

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

# NaNs must propagate, so no flag may let the compiler assume that there are none.
_FLAGS = ["-std=c++17", "-O3", "-march=native", "-fno-trapping-math", "-fno-math-errno"]
if platform.machine() == "x86_64":
    _FLAGS.append("-mprefer-vector-width=512")


def load_library(source: Path, name: str, flags: list[str]) -> ctypes.CDLL:
    command = [*shlex.split(os.environ.get("CXX") or "c++"), *_FLAGS, *flags]
    # The predefined macros give the compiler's version and each instruction set that it may use
    # here. They are part of the cache key, so that nodes with different processors can share a
    # cache.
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
        # The first rank to finish provides the library. It uses a hard link, because a rename would
        # replace a file that another rank has already loaded.
        with suppress(FileExistsError):
            file.hardlink_to(built)


def _run(command: list[str]) -> str:
    try:
        # The compiler gets its own session. Otherwise a signal that asks the run to stop would also
        # kill the compiler, and the run would fall back to different kernels.
        done = subprocess.run(
            command, capture_output=True, text=True, errors="replace", start_new_session=True
        )
    except OSError as error:
        raise Fault(f"there is no compiler `{command[0]}`. Install g++, or set CXX") from error
    if done.returncode:
        raise Fault(f"`{command[0]}` failed: {done.stderr.strip()[:300]}")
    return done.stdout
