"""The checks on every file that a command writes, such as `--out`.

A command may replace an unchanged earlier output of the same kind. It replaces another file only
with `--overwrite`, and never one of its inputs or a run's own files.
"""

import os
import re
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import chain
from pathlib import Path
from typing import BinaryIO

from mocofast.base.errors import UsageError
from mocofast.base.files import atomic_write
from mocofast.base.marks import Container, Kind, add_mark, marked_as
from mocofast.base.urls import looks_like_url, public_form

_CHECKPOINT = re.compile(r"step-\d+(-\w+)?\.(pt|collapsed|damaged)")
_RECORDS = {
    *("index.pt", "start.pt", "config.yaml", "choices.json", "loader.json"),
    *("metrics.jsonl", "knn.jsonl", "monitor.jsonl", "warnings.jsonl", "unusable.jsonl"),
    *("targets.npy", "teacher.jsonl"),
}
_PACKED_INDEX = "mocofast-index.pt"
_MODEL_FILES = "config.json", "preprocessor_config.json", "model.safetensors", "pytorch_model.bin"


def local_path(out: str | Path, flag: str = "--out") -> Path:
    """Return the output name `out` as a local path, or raise `UsageError` if it is a URL.

    Call it on the name of every output file or folder, before anything is created there.
    """
    if looks_like_url(out):
        raise UsageError(
            f"{flag} {public_form(out)} is a URL, and mocofast writes only to files. "
            "Name a path on a disk or a mount, and copy the result from there."
        )
    return Path(out).expanduser()


class Output:
    """A file that a command will write, checked so that writing it destroys nothing of value.

    Create it before the work starts, since it raises `UsageError` for a file that must not be
    replaced. `inputs` are the command's checkpoints, datasets and config files, as the user named
    them.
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
        self.path = Path(os.path.realpath(named))  # A symlink is kept, and its target is written.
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
        tempfile.TemporaryFile(dir=self.path.parent).close()  # Fail early if it is read-only.

    def protect(self, inputs: Iterable[str | Path]) -> None:
        """Raise `UsageError` if the output is the same file as one of the `inputs`.

        Call it for inputs that become known only after the `Output` was created, such as a
        dataset's `files()`.
        """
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
        """Yield a file to write to. Afterwards, add mocofast's mark and move it into place.

        The output appears whole or not at all. `container` is the file's format, which is "zip" for
        `torch.save` and `np.savez`.
        """
        with atomic_write(self.path) as file:
            yield file
            add_mark(file, self._kind, container)

    def _require_ours(self) -> None:
        found = marked_as(self.path)
        if found != self._kind:
            cause = (
                f"holds {found}" if found else "was not written by mocofast, or was changed since"
            )
            if self._kind == "predictions":  # A CSV of predictions has no place for a mark.
                cause = "exists, and may hold your corrections"
            raise UsageError(
                f"{self._name} {cause}. Name a new file, or replace it with --overwrite."
            )


def _files_behind(location: str | Path) -> list[Path]:
    """Return the files that an input's name may refer to.

    Those are the file itself, the FILE of `FILE:KEY`, or the weights and configs in a model's
    folder.
    """
    path = Path(location).expanduser()
    if os.path.isdir(path):
        return [path / name for name in _MODEL_FILES]
    return [path if os.path.exists(path) else Path(str(path).rpartition(":")[0])]


def _is_stored_state(file: Path) -> bool:
    """Return whether the file is a checkpoint, one of a run's records, or a pack's index."""
    if _CHECKPOINT.fullmatch(file.name):
        # A checkpoint is protected wherever it was moved to. An export may have such a name too,
        # but it carries a mark.
        return file.parent.name == "checkpoints" or (file.is_file() and not marked_as(file))
    if file.name in _RECORDS:
        return any(os.path.lexists(file.with_name(name)) for name in ("index.pt", "checkpoints"))
    return file.name == _PACKED_INDEX
