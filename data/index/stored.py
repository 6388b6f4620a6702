"""The index's file format: writing version 3, and reading every version. See docs/formats.md."""

import hashlib
import os
import pickle
import shutil
import struct
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import chain
from pathlib import Path
from typing import Any
from uuid import uuid4

import numpy as np
import torch
from numpy.typing import ArrayLike

from mocofast.base.console import track
from mocofast.base.errors import UsageError
from mocofast.base.files import atomic_write
from mocofast.data.labels.groups import key_of
from mocofast.data.labels.labels import FOLDER, Field, field_named, is_label_name, may_be_label
from mocofast.data.readers.records import Listing, Record
from mocofast.data.spill import batched

FORMAT_VERSION = 3
# A field with more distinct values than its limit is dropped. The folder, and fields named like a
# label, may have `MOST_CLASSES`. Others get `MOST_OTHER_VALUES`, since they may be captions or IDs.
MOST_CLASSES, MOST_OTHER_VALUES, MOST_FIELDS = 1_000_000, 32_000, 64
_ROWS = 64  # The number of rows in each block of a table, except the last block.
_VALUES_AT_ONCE = 1 << 20
# A zip member's local header. It ends with the lengths of the name and the extra field that follow.
_ZIP_HEADER = struct.Struct("<26xHH")

Stored = dict[str, Any]
Row = tuple[str, list[int]]
Block = tuple[Sequence[Any], ...]  # The rows' names, and each row's numbers.


class _Column:
    """An append-only 1-D array that is written to a scratch file, and later mapped as a tensor."""

    def __init__(self, scratch: Path, dtype: Any) -> None:
        self._file, self._dtype, self.length = scratch / uuid4().hex, np.dtype(dtype), 0
        self._stream = self._file.open("wb")

    def append(self, values: ArrayLike) -> None:
        array = np.asarray(values, self._dtype)
        self._stream.write(array.tobytes())
        self.length += len(array)

    def narrowed(self, dtype: Any) -> "_Column":
        self._stream.close()
        narrow = _Column(self._file.parent, dtype)
        for start in range(0, self.length, _VALUES_AT_ONCE):
            offset = start * self._dtype.itemsize
            narrow.append(np.fromfile(self._file, self._dtype, _VALUES_AT_ONCE, offset=offset))
        return narrow

    def mapped(self) -> torch.Tensor:
        """Finish writing, and return the column as a tensor that is memory-mapped from its file.

        The tensor takes memory only for the parts that are read.
        """
        self._stream.close()
        dtype = getattr(torch, self._dtype.name)
        return torch.from_file(str(self._file), shared=True, size=self.length, dtype=dtype)


def _table(blocks: Iterable[Block], scratch: Path) -> list[torch.Tensor]:
    """Compress blocks of rows, and return two tensors: all the bytes, and each block's end offset.

    Before compression, a block holds its count of rows, its count of numbers per row, the numbers,
    and then the names.
    """
    data, ends = _Column(scratch, np.uint8), _Column(scratch, np.int64)
    for names, numbers in blocks:
        table = np.array(numbers, "<i8")
        content = bytes(table.shape) + table.tobytes() + os.fsencode("\0".join(names))
        data.append(np.frombuffer(zlib.compress(content, level=1), np.uint8))
        ends.append([data.length])
    return [data.mapped(), ends.mapped()]


class Table:
    """A read-only table in which each row is a name and a list of integers.

    The rows are compressed in small blocks, so that any single row is quick to read.
    """

    def __init__(self, data: torch.Tensor, ends: torch.Tensor) -> None:
        self._data, self._ends = data.numpy(), ends.numpy()
        self._block = lru_cache(16)(self._read)

    def __getitem__(self, row: int) -> Row:
        block, within = divmod(int(row), _ROWS)
        names, numbers = self._block(block)
        return os.fsdecode(names[within]), numbers[within].tolist()

    def __iter__(self) -> Iterator[Row]:
        for names, numbers in map(self._read, range(len(self._ends))):
            yield from zip(map(os.fsdecode, names), numbers.tolist(), strict=True)

    def _read(self, block: int) -> tuple[list[bytes], np.ndarray]:
        start = self._ends[block - 1] if block else 0
        content = zlib.decompress(self._data[start : self._ends[block]].data)
        rows, width = content[:2]
        numbers = np.frombuffer(content, "<i8", rows * width, offset=2).reshape(rows, width)
        return content[2 + numbers.nbytes :].split(b"\0"), numbers


def _is_wanted(field: str) -> bool:
    return field == FOLDER or is_label_name(field)


class _FieldWriter:
    def __init__(self, name: str, scratch: Path) -> None:
        self.name, self.codes, self.numbers = name, _Column(scratch, np.int32), {"": -1}
        self.limit = MOST_CLASSES if _is_wanted(name) else MOST_OTHER_VALUES

    @property
    def is_kept(self) -> bool:
        return len(self.numbers) - 1 <= self.limit

    def add(self, rows: Iterable[Mapping[str, str]], start: int) -> None:
        # Records from before the field first appeared get -1, for no value.
        while self.codes.length < start:
            self.codes.append(np.full(min(start - self.codes.length, _VALUES_AT_ONCE), -1))
        name, numbers = self.name, self.numbers
        self.codes.append([numbers.setdefault(row.get(name, ""), len(numbers) - 1) for row in rows])


def tabulate(records: Iterable[Record], listing: Listing) -> Stored:
    """Build an index's stored dict from the records, complete except for what `Index.save` adds.

    Its tensors are mapped from scratch files. If a record's span has a fourth number, that is
    stored as the image's checksum.
    """
    digest, count = hashlib.sha256(), 0
    writers: dict[str, _FieldWriter] = {}
    # The field that identifies related images may have too many values to keep. Hashes of the
    # values are then stored instead, which is enough to tell the groups apart.
    column, hashes = listing.place.group_column, _Column(listing.scratch, np.int64)
    otherwise = FOLDER if column == "folder" else column
    checksums = _Column(listing.scratch, np.int16)

    def blocks() -> Iterator[Block]:
        nonlocal count, column, otherwise
        for block in track(batched(records, _ROWS), "indexing", size=len):
            names, fields, spans = zip(*block, strict=True)
            digest.update(os.fsencode("\0" * bool(count) + "\0".join(names)))
            present = dict.fromkeys(chain.from_iterable(fields))
            if column not in writers:  # The user may spell the field's name in another case.
                column, otherwise = field_named(column, present), field_named(otherwise, present)
            for name in present:
                if name not in writers and (
                    len(writers) < MOST_FIELDS or _is_wanted(name) or name == column
                ):
                    writers[name] = _FieldWriter(name, listing.scratch)
            for writer in writers.values():
                if writer.is_kept:
                    writer.add(fields, count)
            if column:
                hashes.append([key_of(row.get(column, row.get(otherwise, ""))) for row in fields])
            count += len(block)
            checksums.append([number for span in spans for number in span[3:]])
            yield names, [span[:3] for span in spans]

    stored: Stored = {"format_version": FORMAT_VERSION, "fields": {}}
    stored["samples"], stored["sample_ends"] = _table(blocks(), listing.scratch)
    watched = (tuple(zip(*block, strict=True)) for block in batched(listing.watched, _ROWS))
    stored["watched"], stored["watched_ends"] = _table(watched, listing.scratch)
    if count and checksums.length == count:
        stored["checksums"] = checksums.mapped()
    for name, writer in writers.items():
        if not writer.is_kept and name in (column, otherwise):
            stored |= {"hashed": column, "hashes": hashes.mapped()}
        elif not writer.is_kept and writer.limit == MOST_CLASSES:
            listing.doubt = f"There are over {MOST_CLASSES:,} classes, so none is kept."
        elif not writer.is_kept and may_be_label(name):
            listing.notes.append(
                f"The field {name!r} has over {writer.limit:,} values, and is dropped."
            )
        elif writer.is_kept and (values := list(writer.numbers)[1:]):
            stored["fields"][name] = values
            stored[f"codes {name}"] = writer.codes.narrowed(
                np.min_scalar_type(-len(values))
            ).mapped()
    return stored | {
        "count": count,
        "names_digest": digest.hexdigest(),
        "shards": listing.shards,
        "ignored": dict(listing.ignored.most_common()),
        "notes": listing.notes,
        "doubt": listing.doubt,
        "source": listing.place.location,
        "listed_at": listing.started_ns,
    }


def save(stored: Stored, file: Path) -> None:
    """Write an index in the format of `torch.save`, without loading its tensors into memory.

    A plain `torch.save` would load every memory-mapped tensor, so their bytes are copied from their
    files instead.
    """
    with atomic_write(file) as stream:
        with torch.serialization.skip_data():  # This leaves a hole for each tensor's values.
            torch.save(stored, stream)
        stream.flush()
        tensors = [value for value in stored.values() if isinstance(value, torch.Tensor)]
        for tensor, offset in zip(tensors, list(_holes(stream.name)), strict=True):
            if len(tensor):
                stream.seek(offset)
                with open(str(tensor.untyped_storage().filename), "rb") as values:
                    shutil.copyfileobj(values, stream)


def _holes(file: str) -> Iterator[int]:
    """Yield the byte offset at which each tensor's values start in a file from `torch.save`.

    The file is a zip, in which torch stores the tensors in order, as `data/0`, `data/1` and so on.
    """
    with open(file, "rb") as stream, zipfile.ZipFile(stream) as archive:
        for member in archive.infolist():
            if Path(member.filename).parent.name == "data":
                stream.seek(member.header_offset)
                lengths = _ZIP_HEADER.unpack(stream.read(_ZIP_HEADER.size))
                yield stream.tell() + sum(lengths)


def load(file: Path) -> Stored:
    """Load an index file, memory-mapped, and fill in the keys that older format versions lack."""
    try:
        stored: Stored = torch.load(file, mmap=True, weights_only=True)
    except (RuntimeError, pickle.UnpicklingError) as error:
        raise UsageError(f"The index {file} is damaged. Restore or delete it.") from error
    if stored["format_version"] > FORMAT_VERSION:
        raise UsageError(f"{file} was written by a newer mocofast. Upgrade to read it.")
    if stored["format_version"] < 3:
        stamps = stored.get(
            "shard_stamps", torch.zeros(2 * len(stored["shards"]), dtype=torch.int64)
        )
        stored |= {"count": len(stored["labels"]), "shard_stamps": stamps.view(-1, 2).tolist()}
        stored |= {"fields": {"class": stored["classes"]}, "codes class": stored["labels"]}
    return {"ignored": {}, "notes": [], "doubt": "", "label_column": ""} | stored


def fields_of(stored: Stored) -> dict[str, Field]:
    fields = stored["fields"].items()
    return {name: Field(values, stored[f"codes {name}"].numpy()) for name, values in fields}


class Version1Table:
    def __init__(self, stored: Stored) -> None:
        self._names, self._ends = stored["names"].numpy(), stored["name_ends"].numpy()
        self._spans = stored["spans"].numpy()

    def __getitem__(self, sample: int) -> Row:
        start, end = self._ends[sample : sample + 2]
        span = self._spans[sample].tolist() if len(self._spans) else []
        return os.fsdecode(self._names[start:end].tobytes()), span
