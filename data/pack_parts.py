"""The images and labels of one part of a source, whatever its kind."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import IO, NamedTuple

from mocofast.data.parallel.workers import map_in_threads
from mocofast.data.readers.archive import archive_files, damage_in
from mocofast.data.readers.contents import REQUESTS_AT_ONCE, Part
from mocofast.data.readers.kinds import MOST_FILE_BYTES, TOO_LARGE, is_image
from mocofast.data.readers.parquet import Columns, table_rows
from mocofast.data.readers.records import Ignored, first_folder, folder_of
from mocofast.data.readers.samples import read_label
from mocofast.data.store import (
    LocalStorage,
    Storage,
    Unreachable,
    open_patiently,
    patiently,
)
from mocofast.errors import UsageError


class Item(NamedTuple):
    """An image, or with no `data` a WebDataset label. `problem` is why it could not be read."""

    name: str
    data: bytes | None
    label: str | None = None
    inside: tuple[str, ...] = ()  # The inner archives that it lies in.
    problem: str = ""


@dataclass(frozen=True)
class PartReader:
    storage: Storage
    columns: Columns
    scratch: Path

    def items(self, part: Part, ignored: Ignored, skip: int = 0) -> Iterator[Item]:
        """`ignored` also counts what lies among the skipped items."""
        if part.kind == "images" or part.version is None:
            read = partial(self._loose_image, part.folder)
            yield from map_in_threads(read, part.names[skip:], REQUESTS_AT_ONCE)
            return
        where = self.storage.shown(part.folder + part.names[0])
        try:
            with open_patiently(self.storage, part.path, part.version) as stream:
                if part.kind == "parquet":
                    yield from islice(self._table(part, stream, where), skip, None)
                else:
                    yield from self._archive(stream, ignored, skip)
        except UsageError:
            raise
        except Exception as error:  # Each format's library raises its own kinds.
            kind = "parquet" if part.kind == "parquet" else "tar or zip"
            raise UsageError(
                f"{where} is not a whole {kind} file ({error}). Replace it or move it away."
            ) from error

    def _loose_image(self, folder: str, name: str) -> Item:
        path, label = folder + name, first_folder(name)
        try:
            data = patiently(partial(self.storage.read, path), self.storage.shown(path))
        except Unreachable as error:
            if not error.is_refusal:  # The storage is away, so no other file would come either.
                raise
            return Item(name, b"", label, problem=f"cannot read: {error.cause}")
        return Item(name, data, label)

    def _table(self, part: Part, stream: IO[bytes], where: str) -> Iterator[Item]:
        folder = folder_of(part.path) if isinstance(self.storage, LocalStorage) else None
        for name, label, data in table_rows(stream, where, self.columns, folder):
            yield Item(f"{part.names[0]}/{name}", data, label)

    def _archive(self, stream: IO[bytes], ignored: Ignored, skip: int) -> Iterator[Item]:
        for inside, entry in islice(archive_files(stream, self.scratch, ignored), skip, None):
            with damage_in("/".join([*inside, entry.name])):
                if not is_image(entry.name):
                    item = Item(entry.name, None, read_label(entry), inside)
                elif entry.size > MOST_FILE_BYTES:
                    item = Item(entry.name, b"", None, inside, TOO_LARGE)
                else:
                    item = Item(entry.name, entry.open().read(), None, inside)
            yield item
