"""The records of a folder, a list file or tar shards, in an order that never varies."""

import tarfile
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import NamedTuple

from mocofast.data.parallel.jobs import map_jobs
from mocofast.data.progress import Progress
from mocofast.data.readers.folder import choose_contents, walk
from mocofast.data.readers.kinds import (
    ARCHIVE_SUFFIXES,
    PARQUET_SUFFIXES,
    NeedsPacking,
    compression_of,
    is_image,
    is_plain_tar,
    splits_among,
)
from mocofast.data.readers.records import Ignored, Listing, Record, Shard, first_folder, reading
from mocofast.data.readers.samples import Member, read_label, samples, wanted_name
from mocofast.data.readers.table import list_records
from mocofast.data.readers.tar import tar_entries
from mocofast.data.spill import Spill
from mocofast.errors import UsageError

INNER_ARCHIVES = "archives inside a shard, which `data pack` would open"

_COMPRESSED_FILES = (*ARCHIVE_SUFFIXES, ".gz", ".xz", ".bz2", ".zst")
_OTHER_TABLES = (".xlsx", ".xls", ".ods", ".json", ".jsonl")
_MOST_NAMED_SHARDS = 10
_BYTES_FOR_A_WORKER = 1 << 24  # Less is listed sooner than a process starts.


class _ListedShard(NamedTuple):
    records: Spill[Record]
    ignored: dict[str, int]
    damage: str = ""
    needs_packing: str = ""


def list_images(path: Path, listing: Listing, workers: int) -> Iterator[Record]:
    """Names and shards are relative to `path` if it is a folder, and else to its parent."""
    name = path.name.lower()
    if path.is_dir():
        return _list_folder(path, listing, workers)
    if is_plain_tar(name):
        return _list_shards(path, [path.name], listing, workers)
    if name.endswith(_COMPRESSED_FILES):
        raise NeedsPacking(path, "is compressed")
    if name.endswith(PARQUET_SUFFIXES):
        raise NeedsPacking(path, "holds its images in a column")
    if name.endswith(_OTHER_TABLES):
        raise UsageError(f"{path} is no list of paths. Save it as CSV, with a column `path`.")
    if is_image(name):
        raise UsageError(f"{path} is a single image. Give the folder that holds your images.")
    return list_records(path, listing)


def _list_folder(root: Path, listing: Listing, workers: int) -> Iterator[Record]:
    kind, names = choose_contents(walk(root, listing), listing)
    if kind == "images":
        return (Record(name, first_folder(name)) for name in names.drain())
    if kind == "parquet":
        raise NeedsPacking(root, "holds parquet or Arrow files")
    if not all(map(is_plain_tar, names)):
        raise NeedsPacking(root, "holds compressed archives")
    return _list_shards(root, list(names), listing, workers)


def note_on_splits(archives: list[str]) -> list[str]:
    splits = splits_among(archives)
    return [f"The archives of {' and '.join(splits)} are taken as one dataset."] if splits else []


def _list_shards(
    source: Path, names: list[str], listing: Listing, workers: int
) -> Iterator[Record]:
    root = source if source.is_dir() else source.parent
    for name in names:
        if not (root / name).is_file():
            raise UsageError(f"{root / name} is a dangling link, or no file. Restore or remove it.")
        listing.watch(root / name)
        listing.shards.append(Shard.at(root, name))
    listing.notes += note_on_splits(names)
    size = sum(shard.size for shard in listing.shards)
    workers = min(workers, len(names), size // _BYTES_FOR_A_WORKER)
    list_shard = partial(_list_shard, root, listing.scratch, Progress("listing", "files in shards"))
    damaged = []
    with closing(map_jobs(list_shard, enumerate(names), workers)) as listed:
        for name, shard in zip(names, listed, strict=True):
            if shard.needs_packing:
                subject = "" if source.is_file() else f"holds {name}, which "
                raise NeedsPacking(source, subject + shard.needs_packing)
            if shard.damage:
                damaged.append(f"  {root / name}: {shard.damage}")
            listing.ignored.merge(shard.ignored)
            yield from shard.records.drain()
    if damaged:
        heading = f"{len(damaged)} of {len(names)} shards are not a whole tar file:"
        remedy = "Replace them or move them away."
        raise UsageError(heading, *damaged[:_MOST_NAMED_SHARDS], remedy)


def _list_shard(
    root: Path, scratch: Path, progress: Progress, job: tuple[int, str]
) -> _ListedShard:
    number, name = job
    ignored, nothing = Ignored(), Spill[Record](scratch)
    try:
        members = _members(root, number, name, ignored, progress)
        records = Spill(scratch, samples(members, scratch, ignored))
    except tarfile.CompressionError:
        return _ListedShard(nothing, {}, needs_packing="is compressed")
    except tarfile.TarError as error:
        return _ListedShard(nothing, {}, damage=str(error))
    if inner := sum(ignored.pop(suffix, 0) for suffix in ARCHIVE_SUFFIXES):
        if inner >= len(records):
            return _ListedShard(nothing, {}, needs_packing="holds further archives")
        ignored[INNER_ARCHIVES] = inner
    return _ListedShard(records, dict(ignored))


def _members(
    root: Path, number: int, shard: str, ignored: Ignored, progress: Progress
) -> Iterator[Member]:
    with reading(root / shard), open(root / shard, "rb") as stream:
        if compression_of(stream.peek()):
            raise tarfile.CompressionError
        for entry in progress.count(tar_entries(stream, ignored)):
            name = wanted_name(entry, ignored)
            if name and is_image(name):
                yield Member(name, (shard,), (number, entry.offset, entry.size))
            elif name:
                yield Member(name, (shard,), None, read_label(entry))
