"""Opening a dataset's index: a packed folder's own, a cached one, or a newly built one."""

import os
import shlex
import shutil
import zlib
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import IO

from mocofast.base.errors import UsageError
from mocofast.base.files import atomic_write, cache_folder, locked, scratch_folder
from mocofast.base.urls import is_url
from mocofast.data.checksums import checked_part, checksum
from mocofast.data.config import DataConfig
from mocofast.data.index import stored as formats
from mocofast.data.index.index import Index
from mocofast.data.parallel.process_pool import map_in_processes
from mocofast.data.parallel.workers import map_in_threads
from mocofast.data.readers import kinds
from mocofast.data.readers.archive import archive_members
from mocofast.data.readers.contents import Contents, find_contents, locate
from mocofast.data.readers.folder import image_records
from mocofast.data.readers.metadata import with_metadata
from mocofast.data.readers.records import Findings, Listing, Place, Record, describe_ignored, whole
from mocofast.data.readers.samples import Member, samples
from mocofast.data.readers.table import table_records
from mocofast.data.readers.tar import Entry
from mocofast.data.source import READS_AT_ONCE
from mocofast.data.spill import Spill, batched
from mocofast.data.store.clients import COARSEST_CLOCK_NS, tag_of

# Raise the number when the readers list the same files differently, so that caches are rebuilt.
_RULES = 2, kinds.IMAGE_SUFFIXES
# Listing fewer bytes than `_BYTES_FOR_A_WORKER` takes less time than starting a process.
_MOST_WORKERS, _BYTES_FOR_A_WORKER = 64, 1 << 24


def open_index(
    path: str | Path | Place, config: DataConfig | None = None, pinned: Path | None = None
) -> Index:
    """Return the index of the dataset at `path`, building and caching it if necessary.

    `config` gives the root, the label column and the size of the cache for remote files. `pinned`
    is the index file that a training run has kept, and is used instead if it is given.
    """
    config = config or DataConfig()
    place = path if isinstance(path, Place) else locate(path, config)
    file = pinned or Path(place.location, kinds.PACKED_INDEX)
    if not pinned and (place.kind != "pack" or is_url(place.location)):
        file = _cached(place)
    return Index(formats.load(file), place, file, config.label_column)


def _cached(place: Place) -> Path:
    packed = place.path(kinds.PACKED_INDEX)
    version = place.kind == "pack" and place.store.version(packed)
    # If the server cannot show that a pack's index has changed, the index is downloaded again each
    # time, always into the same file.
    may_be_kept = not version or version.shows_changes
    identity = place.location, place.root, may_be_kept and version
    tag = tag_of(*identity, _RULES, place.group_column)
    # The format version is in the name, since older versions listed some datasets by other rules.
    file = cache_folder() / f"{tag:x}-{formats.FORMAT_VERSION}.pt"
    if may_be_kept and _is_fresh(file, place):
        return file
    with _building(file) as scratch:
        if may_be_kept and _is_fresh(file, place):  # Another process built it meanwhile.
            return file
        if place.kind == "pack":
            with place.store.open(packed) as remote, atomic_write(file) as local:
                shutil.copyfileobj(remote, local)
        else:
            listing = Listing(place, scratch)
            index = new_index(records_of(find_contents(listing), listing), listing, file)
            index.save(listing.shard_versions)
    return file


def _is_fresh(file: Path, place: Place) -> bool:
    with suppress(OSError, UsageError, zlib.error):  # A missing or damaged index is rebuilt.
        stored = formats.load(file)
        if place.kind == "pack":
            return True
        # An earlier release built this index, without checksums.
        if stored["shards"] and "checksums" not in stored:
            return False
        # A path modified just before the listing counts as changed, since a coarse clock could give
        # a later change the same time stamp.
        settled = stored["listed_at"] - COARSEST_CLOCK_NS

        def are_unchanged(rows: list[formats.Row]) -> bool:
            stamps = ((place.store.stamp(path), then) for path, then in rows)
            return all(now.modified_ns <= settled and list(now) == then for now, then in stamps)

        watched = formats.Table(stored["watched"], stored["watched_ends"])
        return all(map_in_threads(are_unchanged, batched(watched, 64), READS_AT_ONCE))
    return False


@contextmanager
def _building(file: Path) -> Iterator[Path]:
    """Lock the index `file` against other processes, and yield a scratch folder for building it.

    The folder lies beside the file, on disk, since /tmp may be in memory.
    """
    try:
        with (
            locked(file.with_suffix(".lock")),
            scratch_folder(file.with_suffix(".scratch")) as scratch,
        ):
            yield scratch
    except OSError as error:
        raise UsageError(
            f"Cannot cache the index in {file.parent}: {error.strerror}. "
            "Set XDG_CACHE_HOME to a folder that you can write to."
        ) from error


def new_index(records: Iterator[Record], listing: Listing, file: Path, column: str = "") -> Index:
    """Return an index of the records, which is yet to be saved."""
    stored = formats.tabulate(records, listing)
    if not stored["count"]:
        raise UsageError(
            f"{listing.place.location} holds no images. {describe_ignored(listing.ignored)}Give a "
            f"folder with {', '.join(kinds.IMAGE_SUFFIXES)} or .npy files, .tar shards, or a list."
        )
    return Index(stored, listing.place, file, column)


def records_of(contents: Contents, listing: Listing) -> Iterator[Record]:
    """Yield a record for each image of a dataset that allows random access.

    That means loose images, a list or plain tars. Any other dataset raises a `UsageError` which
    tells the user to pack it.
    """
    place = listing.place
    if contents.kind == "images":
        yield from image_records(contents.names.drain(), contents.tables, listing)
    elif contents.kind == "list":
        with place.store.open(place.location) as stream:
            yield from table_records(stream, place.location, "", listing)
    elif contents.kind == "parquet":
        raise _needs_packing(place, "its images are in parquet or Arrow files")
    else:
        listing.shards += contents.names
        listing.shard_versions = versions = place.versions(listing.shards)
        for watched in zip(map(place.path, listing.shards), versions, strict=True):
            listing.watched.append(watched)
        # Use all cores, since the job's other ranks are only waiting.
        workers = min(_MOST_WORKERS, len(os.sched_getaffinity(0)), len(versions))
        workers = min(workers, sum(version.size for version in versions) // _BYTES_FOR_A_WORKER)
        shards = map_in_processes(
            partial(_list_shard, listing), range(len(versions)), workers if workers > 1 else 0
        )
        with closing(shards):
            yield from with_metadata(_drained(shards, listing), contents.tables, listing)


def _drained(
    shards: Iterator[tuple[Spill[Record], Findings]], listing: Listing
) -> Iterator[Record]:
    for records, findings in shards:
        listing.add(*findings)
        yield from records.drain()


def _list_shard(of_all: Listing, number: int) -> tuple[Spill[Record], Findings]:
    listing, name = Listing(of_all.place, of_all.scratch), of_all.shards[number]
    path = listing.place.path(name)
    with whole(path, "tar"), listing.store.open(path, of_all.shard_versions[number]) as stream:
        is_named_so = kinds.is_archive(name) and kinds.suffix_of(name) != ".tar"
        if is_named_so or kinds.format_of(stream.peek()) not in ("tar", None):
            raise _needs_packing(listing.place, f"{name} is compressed")
        found = archive_members(stream, (name,), listing, nesting=0)
        members = (_located(member, entry, number, stream) for member, entry in found)
        records = Spill(listing.scratch, samples(members, listing))
    if inner := sum(listing.ignored.pop(suffix, 0) for suffix in kinds.ARCHIVE_SUFFIXES):
        if inner >= len(records):
            raise _needs_packing(listing.place, f"{name} holds further archives")
        listing.ignored["archives inside a shard, which `data pack` would open"] = inner
    return records, (listing.ignored, listing.doubt)


def _located(member: Member, entry: Entry, shard: int, stream: IO[bytes]) -> Member:
    """Return an archive's member with its `span` set to its shard, offset, size and checksum.

    Only images need a span, so a label file is returned unchanged.
    """
    if member.labels is not None:
        return member
    part = checked_part(entry.size)
    stream.seek(entry.offset + part.start)
    content = stream.read(part.stop - part.start)
    return member._replace(span=(shard, entry.offset, entry.size, checksum(content)))


def _needs_packing(place: Place, cause: str) -> UsageError:
    return UsageError(
        f"{place.location} cannot be read at random, since {cause}. Write it as shards, and use "
        f"those: mocofast data pack {shlex.quote(place.location)} --out SHARDS"
    )
