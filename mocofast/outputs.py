"""The one guard for `--out`: a command replaces its own earlier output, and nothing else."""

import os
import re
import tempfile
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import chain
from pathlib import Path
from typing import BinaryIO

from mocofast.errors import UsageError
from mocofast.files import atomic_write
from mocofast.marks import Container, Kind, add_mark, marked_as
from mocofast.urls import looks_like_url, public_form

_CHECKPOINT = re.compile(r"step-\d+(-\w+)?\.pt")
_RECORDS = re.compile(r"index\.pt|config\.yaml|choices\.json|(metrics|warnings|unusable)\.jsonl")
_PACKED_INDEX = "mocofast-index.pt"
_MODEL_FILES = "config.json", "preprocessor_config.json", "model.safetensors", "pytorch_model.bin"


def local_path(out: str | Path, flag: str = "--out") -> Path:
    """Where a file or a folder goes. Call it on every such name, before anything is made there."""
    if looks_like_url(out):
        raise UsageError(
            f"{flag} {public_form(out)} is a URL, and mocofast writes only to files. "
            "Name a path on a disk or a mount, and copy the result from there."
        )
    return Path(out).expanduser()


class Output:
    """A file that a command will write. Make it before the work: it refuses what would be lost.

    `inputs` are the command's checkpoints, datasets and config files, as the user named them.
    """

    def __init__(
        self,
        out: str | Path,
        kind: Kind,
        overwrite: bool = False,
        inputs: Iterable[str | Path] = (),
        flag: str = "--out",
    ) -> None:
        named = local_path(out, flag)
        self.path = Path(os.path.realpath(named))  # A link stays, and its target is written.
        self._kind, self._name = kind, f"{flag} {out}"
        if self.path.exists() and not self.path.is_file():
            what = "a folder" if self.path.is_dir() else "no regular file"
            raise UsageError(f"{self._name} is {what}. Name a new file.")
        if _is_stored_state(named.absolute()) or _is_stored_state(self.path):
            raise UsageError(f"{self._name} belongs to a run or a pack. Name another file.")
        self.protect(chain.from_iterable(map(_files_behind, inputs)))
        if not overwrite and self.path.exists() and self.path.stat().st_size:
            self._require_ours()
        self.path.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=self.path.parent).close()  # Raises if it takes no new file.

    def protect(self, inputs: Iterable[str | Path]) -> None:
        """For inputs that are known only later, such as an index's `files()`."""
        if not self.path.exists():
            return
        ours = self.path.stat()
        for file in inputs:
            with suppress(OSError):
                if os.path.samestat(os.stat(file), ours):
                    raise UsageError(
                        f"{self._name} is one of this command's inputs. Name another file."
                    )

    @contextmanager
    def write(self, container: Container) -> Iterator[BinaryIO]:
        """Whole or not at all, and marked. `torch.save` and `np.savez` write a "zip"."""
        with atomic_write(self.path) as file:
            yield file
            add_mark(file, self._kind, container)

    def _require_ours(self) -> None:
        found = marked_as(self.path)
        if found != self._kind:
            cause = (
                f"holds {found}" if found else "was not written by mocofast, or was changed since"
            )
            raise UsageError(
                f"{self._name} {cause}. Name a new file, or replace it with --overwrite."
            )


def _files_behind(location: str | Path) -> list[Path]:
    """Also the file of `FILE:KEY`, and those of a model's folder."""
    path = Path(location).expanduser()
    if os.path.isdir(path):
        return [path / name for name in _MODEL_FILES]
    return [path if os.path.exists(path) else Path(str(path).rpartition(":")[0])]


def _is_stored_state(file: Path) -> bool:
    if _CHECKPOINT.fullmatch(file.name):
        return file.exists() or file.parent.name == "checkpoints"
    if _RECORDS.fullmatch(file.name):
        return any(os.path.lexists(file.with_name(name)) for name in ("index.pt", "checkpoints"))
    return file.name == _PACKED_INDEX


_END_BYTES = 1024
_STORED_STATE = "a run's checkpoint or index"


def check_output(out: Path, kind: str, inputs: Iterable[str | Path] = ()) -> None:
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
