"""`data pack`: a dataset as ordinary WebDataset-style tar shards, with their index."""

import fcntl
import hashlib
import logging
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from mocofast.data.convert import Converter
from mocofast.data.fetch import Fetch, fingerprint
from mocofast.data.images.errors import UnusableImage
from mocofast.data.index.cache import INNER_ARCHIVES
from mocofast.data.index.index import Index, open_index
from mocofast.data.index.stored import recorded_shards
from mocofast.data.pack_parts import PartReader
from mocofast.data.pack_shards import ShardWriter
from mocofast.data.parallel.workers import chunked
from mocofast.data.readers.contents import Part, find_parts
from mocofast.data.readers.kinds import PACKED_INDEX, UNFINISHED_PACK, NeedsPacking, is_url
from mocofast.data.readers.parquet import Columns
from mocofast.data.readers.records import Ignored, Listing
from mocofast.data.store import storage_of
from mocofast.data.survey import SAMPLED_FILES, index_notes, listing_notes, sampled, show_notes
from mocofast.data.unusable import Unusable, is_mostly_unusable, is_too_many
from mocofast.errors import UsageError
from mocofast.files import PARTIAL_SUFFIX

log = logging.getLogger(__name__)

_MOST_NAMED = 10


class _TooManyUnusable(UsageError):
    pass


class Packed(NamedTuple):
    images: int
    classes: int
    shards: int
    unusable: list[Unusable]
    ignored: dict[str, int]


@dataclass(frozen=True, kw_only=True)
class Pack:
    """The work is kept in `OUT.partial`, so `out` appears only once it is complete."""

    source: str
    out: Path
    shard_size: int
    converter: Converter
    columns: Columns
    workers: int

    @property
    def _partial(self) -> Path:
        return self.out.with_name(self.out.name + PARTIAL_SUFFIX)

    def run(self) -> Packed:
        self._check_arguments()
        index = self._index_if_readable_at_random()
        with self._working() as scratch:
            if index is None:
                return self._pack_stream(scratch)
            show_notes(index_notes(index))
            if self.converter.changes_files:
                self.converter.refuse_flat(_sampled_files(index), self.source)
            job = self._job_folder(_identity(index))
            return self._write(index, job, scratch)

    def _check_arguments(self) -> None:
        out, max_side = self.out, self.converter.max_side
        if self.shard_size < 1 or (max_side is not None and max_side < 1):
            raise UsageError("--shard_size and --max_side must be at least 1.")
        if out.exists() and (out.is_file() or any(out.iterdir())):
            raise UsageError(f"{out} is not an empty folder. Use another --out.")
        is_local = self.source and not is_url(self.source)
        if is_local and out.is_relative_to(Path(self.source).expanduser().resolve()):
            raise UsageError(f"{out} is inside the dataset. Use an --out beside it.")
        if self._partial.exists() and not (self._partial / UNFINISHED_PACK).exists():
            raise UsageError(f"{self._partial} is in the way. Move it, or use another --out.")

    def _index_if_readable_at_random(self) -> Index | None:
        try:
            index = open_index(self.source, self.workers)
        except NeedsPacking:
            return None
        if INNER_ARCHIVES in index.ignored:
            return None
        self._refuse_columns()
        return index

    def _refuse_columns(self) -> None:
        if any(self.columns):
            raise UsageError(
                "--image_column and --label_column are for parquet files. "
                "In a CSV file, call those columns `path` and `label`."
            )

    @contextmanager
    def _working(self) -> Iterator[Path]:
        """Holds the partial folder's lock, and yields a scratch folder in it."""
        partial, scratch = self._partial, self._partial / "scratch"
        partial.mkdir(parents=True, exist_ok=True)
        with (partial / UNFINISHED_PACK).open("w") as lock:
            try:
                fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except (BlockingIOError, PermissionError) as error:
                raise UsageError(f"Another pack is writing to {partial}. Wait for it.") from error
            shutil.rmtree(scratch, ignore_errors=True)
            scratch.mkdir()
            if self._has_work():
                log.info(f"Continuing from {partial}.")
            try:
                yield scratch
            except BaseException:
                if self._has_work():
                    log.info(f"The work so far is in {partial}. The same command continues it.")
                else:
                    shutil.rmtree(partial, ignore_errors=True)
                raise
        shutil.rmtree(partial)

    def _has_work(self) -> bool:
        return any(self._partial.glob("*/*/*.json"))

    def _settings(self) -> object:
        """What changes the stored bytes."""
        config = self.converter.config
        return self.converter.max_side, config.value_range, config.max_pixels, self.columns

    def _job_folder(self, source: object) -> Path:
        """Shards of another source or other settings are dropped, with what they were made from."""
        job = self._partial / f"job-{fingerprint(source, self._settings(), self.shard_size)}"
        for other in set(self._partial.glob("job-*")) - {job}:
            log.info("The source or the options have changed, so the work starts anew.")
            shutil.rmtree(self._partial / "fetched", ignore_errors=True)
            shutil.rmtree(other)
        return job

    def _pack_stream(self, scratch: Path) -> Packed:
        storage, listing = storage_of(self.source), Listing(self.source, scratch)
        parts = find_parts(self.source, storage, listing)
        reader = PartReader(storage, self.columns, scratch)
        kind = next((part.kind for part in parts), None)
        if kind != "parquet":
            self._refuse_columns()
        convert = None
        if self.converter.changes_files:
            convert = self.converter.convert_if_usable
            self.converter.refuse_flat(_first_files(reader, parts), self.source)

        fetch = Fetch(reader, parts, self._partial / "fetched", convert, self._settings())
        job = self._job_folder(fetch.identity())
        index = fetch.run(listing, self.workers)
        show_notes(listing_notes(index, self.source))
        if self._is_past_limit(len(index.problems), len(index)):
            fetch.forget_unreadable()
            raise self._too_many(list(index.problems.items()), len(index))
        try:
            return self._write(index, job, scratch)
        except _TooManyUnusable:
            if kind == "images":  # Behind a URL their versions are unknown, and so is a repair.
                shutil.rmtree(fetch.folder)
                shutil.rmtree(job)
            raise

    def _write(self, index: Index, job: Path, scratch: Path) -> Packed:
        shards = job / "shards"
        writer = ShardWriter(index, self.converter, self.shard_size, shards, job / "receipts")
        unusable = writer.write_all(self.workers)
        if self._is_past_limit(len(unusable), len(index)):
            raise self._too_many([(path, reason) for _, path, reason in unusable], len(index))
        for leftover in shards.glob(f".*{PARTIAL_SUFFIX}"):
            leftover.unlink()
        listing = Listing(self.source, scratch / "packed")
        listing.scratch.mkdir()
        Index.build(writer.records(listing), listing, shards, shards / PACKED_INDEX)
        shards.replace(self.out)
        return Packed(len(index), len(index.classes), writer.count, unusable, index.ignored)

    def _is_past_limit(self, unusable: int, total: int) -> bool:
        limit = self.converter.config.max_unusable
        return is_too_many(unusable, total, limit) or is_mostly_unusable(unusable, total, limit)

    def _too_many(self, reasons: list[tuple[str, str]], total: int) -> UsageError:
        limit = self.converter.config.max_unusable
        lines = [
            f"At least {len(reasons):,} of {total:,} files are unusable, more than --max_unusable "
            f"({limit:.1%}) allows, such as:",
            *(f"  {path}: {reason}" for path, reason in reasons[:_MOST_NAMED]),
            "Restore them or raise the limit, then run the command again.",
        ]
        return _TooManyUnusable(*lines)


def _identity(index: Index) -> object:
    """What stays the same while a dataset does, even if its index is built anew."""
    labels = hashlib.sha256()
    for chunk in chunked(len(index), 1 << 24):
        labels.update(index.labels[chunk.start : chunk.stop].tobytes())
    names, shards = index.record["names_digest"], recorded_shards(index.record)
    return str(index.source), names, shards, index.classes, labels.hexdigest()


def _first_files(reader: PartReader, parts: Iterable[Part]) -> Iterator[bytes]:
    items = chain.from_iterable(reader.items(part, Ignored()) for part in parts)
    return islice((item.data for item in items if item.data), SAMPLED_FILES)


def _sampled_files(index: Index) -> Iterator[bytes]:
    for sample in sampled(index):
        with suppress(UnusableImage):
            yield index.read(sample)
