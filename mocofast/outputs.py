"""The one guard for `--out`: a command may replace an earlier output, and nothing else."""

import os
import tempfile
import zipfile
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Literal

from mocofast.errors import UsageError

Kind = Literal[
    "weights", "features", "a report", "a picture", "Detectron2's weights", "an ONNX model"
]

_END_BYTES = 1024
_STORED_STATE = "a run's checkpoint or index"


def check_output(out: Path, kind: Kind, inputs: Iterable[str | Path] = ()) -> None:
    """Call it before the work. `inputs` are the command's own files and datasets."""
    if out.is_dir():
        raise UsageError(f"--out {out} is a folder. Name a new file.")
    if out.exists() and out.stat().st_size:
        for source in (Path(each).expanduser().resolve() for each in inputs):
            # A dataset's pictures are inputs. A run folder may also hold the run's exports.
            is_inside = kind == "a picture" and out.resolve().is_relative_to(source)
            if is_inside or out.resolve() == source:
                raise UsageError(f"--out {out} is one of this command's inputs. Name a new file.")
        found = _kind_of(out)
        if found != kind:
            raise UsageError(
                f"--out {out} already holds {found}, and would be replaced. Name a new file."
            )
    out.parent.mkdir(parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=out.parent).close()  # Raises if the folder takes no new file.


def is_stored_state(file: Path) -> bool:
    return _kind_of(file) == _STORED_STATE


def _kind_of(file: Path) -> str:
    with file.open("rb") as stream:
        start = stream.read(_END_BYTES)
        stream.seek(max(0, stream.seek(0, os.SEEK_END) - _END_BYTES))
        end = stream.read()
    if start.startswith(b"PK") and zipfile.is_zipfile(file):
        with suppress(zipfile.BadZipFile):
            return _kind_of_archive(file)
    if start.startswith(b"\x89PNG"):
        return "a picture"
    if start[2:11] == b"\x12\x07pytorch":  # ONNX's version, and then the producer's name.
        return "an ONNX model"
    if b"<title>mocofast report</title>" in start:
        return "a report"
    if start.startswith(b"\x80") and b"mocofast" in end:  # A pickle that names its author.
        return "Detectron2's weights"
    return "weights" if start[8:10] == b'{"' else "something else"  # As safetensors begins.


def _kind_of_archive(file: Path) -> str:
    with zipfile.ZipFile(file) as archive:
        names = archive.namelist()
        if "features.npy" in names:
            return "features"
        pickles = [name for name in names if name.endswith("/data.pkl")]  # torch.save's
        if not pickles:
            return "something else"
        with archive.open(pickles[0]) as stream:
            return _STORED_STATE if b"format_version" in stream.read(1 << 24) else "weights"
