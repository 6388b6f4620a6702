"""The memory-mapped index of a dataset: built once, cached, and pinned by each run."""

import fcntl
import hashlib
import os
import pickle
import shutil
import stat
import tarfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import chain
from pathlib import Path
from typing import Self

import numpy as np
import torch

from mocofast.data.images.errors import ShardRewritten, UnreadableFile, UnusableImage
from mocofast.data.index.blocks import Blocks, Row
from mocofast.data.index.cache import list_images
from mocofast.data.index.columns import save_columns
from mocofast.data.index.stored import (
    FORMAT_VERSION,
    Stored,
    sample_table,
    write_columns,
)
from mocofast.data.readers.kinds import (
    IMAGE_SUFFIXES,
    MOST_FILE_BYTES,
    PACKED_INDEX,
    TOO_LARGE,
    UNFINISHED_PACK,
    NeedsPacking,
    is_pattern,
    is_url,
)
from mocofast.data.readers.records import Listing, Record, describe_ignored, stamp_of
from mocofast.data.readers.tar import is_header_of
from mocofast.errors import UsageError
from mocofast.files import PARTIAL_SUFFIX, atomic_write, cache_folder

_SAMPLED_FILES = 16
_COARSEST_CLOCK_NS = 2_000_000_000
_MOST_WORKERS = 64


class Index:
    """Sample `i`'s name, label and bytes. The record's format is in docs/formats.md."""

    def __init__(self, record: Stored, source: Path, file: Path | None = None) -> None:
        self.record, self.source, self.file = record, source, file
        self.root = source if source.is_dir() else source.parent
        self.classes: list[str] = record["classes"]
        self.labels: np.ndarray = record["labels"].numpy()  # Of any signed type.
        self.shards: list[str] = record["shards"]
        self.ignored: dict[str, int] = record.get("ignored", {})
        self._samples = sample_table(record)

    @classmethod
    def build(cls, records: Iterable[Record], listing: Listing, source: Path, file: Path) -> Self:
        plain, columns = write_columns(records, listing)
        if not len(columns["labels"]):
            raise UsageError(
                f"{listing.subject} holds no images. {describe_ignored(listing.ignored)}Give a "
                f"folder with {', '.join(IMAGE_SUFFIXES)} files or .tar shards, or a list of paths."
            )
        plain |= {"source": str(source), "listed_at": listing.started_ns}
        mapped = {name: column.mapped() for name, column in columns.items()}
        plain["probes"] = Index(plain | mapped, source).sample_digests()
        save_columns(plain, columns, file)
        return cls.load(file, source)

    @classmethod
    def load(cls, file: Path, source: Path) -> Self:
        try:
            record = torch.load(file, mmap=True, weights_only=True)
        except (RuntimeError, pickle.UnpicklingError) as error:
            raise _damaged(file) from error
        if record["format_version"] > FORMAT_VERSION:
            raise UsageError(f"{file} was written by a newer mocofast. Upgrade to read it.")
        return cls(record, source, file)

    def pin(self, target: Path) -> None:
        """Give a run this index for good. No index changes once it is written, so it is shared."""
        assert self.file is not None
        link = target.with_name(f".{target.name}{PARTIAL_SUFFIX}")
        link.unlink(missing_ok=True)
        for twin in chain([self.file], self._pinned_by_other_runs(target)):
            with suppress(OSError):  # It is on another file system, or belongs to someone else.
                os.link(twin, link)
                break
        else:
            if not self.is_packed:
                with self.file.open("rb") as original, atomic_write(target) as copy:
                    shutil.copyfileobj(original, copy)
                return
            link.symlink_to(self.file)  # It lasts as long as the images do.
        link.replace(target)
        link.unlink(missing_ok=True)  # `replace` leaves it if both were one file already.

    def _pinned_by_other_runs(self, target: Path) -> Iterator[Path]:
        assert self.file is not None
        identity = "source", "listed_at", "names_digest"
        for other in target.absolute().parent.parent.glob(f"*/{target.name}"):
            with suppress(OSError, UsageError, KeyError):
                if not other.is_symlink() and other.stat().st_size == self.file.stat().st_size:
                    theirs = Index.load(other, self.source).record
                    if all(theirs[key] == self.record[key] for key in identity):
                        yield other

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def is_packed(self) -> bool:
        return (self.source / PACKED_INDEX).is_file()

    def locate(self, sample: int) -> Row:
        """The sample's name, and its shard's number, offset and size unless it is a loose file."""
        try:
            return self._samples[sample]
        except zlib.error as error:
            raise _damaged(self.file) from error

    def name(self, sample: int) -> str:
        return self.locate(sample)[0]

    def class_of(self, sample: int) -> str:
        label = self.labels[sample]
        return self.classes[label] if label >= 0 else ""

    def path(self, sample: int) -> str:
        """Where the sample is, for people to read."""
        name, span = self.locate(sample)
        if span:
            return f"{self.root / self.shards[span[0]]}/{name.lstrip('/')}"
        return os.path.join(self.root, name)

    def files(self) -> Iterator[str]:
        """Each file that the dataset is read from."""
        yield str(self.source)
        for name in self.shards or map(self.name, range(len(self))):
            yield os.path.join(self.root, name)

    def file_of(self, sample: int) -> str:
        name, span = self.locate(sample)
        return os.path.join(self.root, self.shards[span[0]] if span else name)

    def read(self, sample: int) -> bytes:
        name, span = self.locate(sample)
        file = os.path.join(self.root, self.shards[span[0]] if span else name)
        try:
            # Opening a named pipe would wait for ever.
            status = os.stat(file)
            if not stat.S_ISREG(status.st_mode):
                raise UnusableImage("not a regular file")
            if (span[2] if span else status.st_size) > MOST_FILE_BYTES:
                raise UnusableImage(TOO_LARGE)
            with open(file, "rb") as stream:
                if not span:
                    return stream.read()
                _, offset, size = span
                stream.seek(offset - tarfile.BLOCKSIZE)
                header, data = stream.read(tarfile.BLOCKSIZE), stream.read(size)
        except OSError as error:
            is_dangling = os.path.islink(file) and not os.path.exists(file)
            reason = "a dangling link" if is_dangling else f"cannot read: {error.strerror}"
            raise UnreadableFile(reason) from error
        if len(data) < size or not is_header_of(header, size, name, sample):
            raise ShardRewritten("its shard was cut or rewritten after it was indexed")
        return data

    def probed_samples(self) -> list[int]:
        """A few that are evenly spaced."""
        return sorted(set(map(int, np.linspace(0, len(self) - 1, _SAMPLED_FILES))))

    def sample_digests(self) -> list[str]:
        """Digests of the probed files as they are now; empty for an unreadable one."""
        digests = []
        for sample in self.probed_samples():
            try:
                digests.append(hashlib.sha256(self.read(sample)).hexdigest()[:16])
            except UnusableImage:
                digests.append("")
        return digests

    def is_stale(self) -> bool:
        # A change just before the listing could share its time stamp with one just after.
        settled = self.record["listed_at"] - _COARSEST_CLOCK_NS
        watched = Blocks(self.record["watched"], self.record["watched_ends"])
        return any(
            modified > settled or stamp_of(path) != (modified, rest)
            for path, (modified, rest) in watched
        )


def _damaged(file: Path | None) -> UsageError:
    return UsageError(f"The index {file} is damaged. Restore or delete it.")


def resolve_source(path: str | Path) -> Path:
    if not str(path):
        raise UsageError("No dataset was given. Set --data.path to a folder of images.")
    if is_url(str(path)):
        raise NeedsPacking(path, "is a URL")
    source = Path(os.path.abspath(os.path.expanduser(path)))
    if not source.exists():
        if is_pattern(str(path)):
            raise NeedsPacking(path, "is a pattern of names")
        raise UsageError(
            f"{path} does not exist. Give a folder of images or tar shards, or a list."
        )
    if (source / UNFINISHED_PACK).exists():
        raise UsageError(f"{path} is an unfinished pack. Run its `mocofast data pack` again.")
    return source


def open_index(path: str | Path, workers: int | None = None) -> Index:
    """The index of `path`, from the cache unless the dataset has changed."""
    source = resolve_source(path)
    if (source / PACKED_INDEX).is_file():
        return Index.load(source / PACKED_INDEX, source)
    # The version is in the name, since older versions listed some datasets by other rules.
    file = cache_folder() / f"{hashlib.sha256(bytes(source)).hexdigest()[:32]}-{FORMAT_VERSION}.pt"
    if cached := _if_fresh(file, source):
        return cached
    with _building(file) as scratch:
        if cached := _if_fresh(file, source):  # Another process built it while this one waited.
            return cached
        # All cores, since a job's other ranks only wait.
        workers = min(_MOST_WORKERS, len(os.sched_getaffinity(0))) if workers is None else workers
        listing = Listing(str(path), scratch)
        return Index.build(list_images(source, listing, workers), listing, source, file)


def _if_fresh(file: Path, source: Path) -> Index | None:
    with suppress(OSError, UsageError, zlib.error):  # A missing or damaged one is built anew.
        cached = Index.load(file, source)
        if not cached.is_stale():
            return cached
    return None


@contextmanager
def _building(file: Path) -> Iterator[Path]:
    """A scratch folder for one process at a time. It is on disk, as /tmp may not be."""
    scratch = file.with_suffix(".scratch")
    with ExitStack() as stack:
        try:
            file.parent.mkdir(parents=True, exist_ok=True)
            fcntl.lockf(stack.enter_context(file.with_suffix(".lock").open("w")), fcntl.LOCK_EX)
            shutil.rmtree(scratch, ignore_errors=True)  # What a killed process left.
            scratch.mkdir()
            stack.callback(shutil.rmtree, scratch, ignore_errors=True)
            yield scratch
        except OSError as error:
            raise UsageError(
                f"Cannot cache the index in {file.parent}: {error.strerror}. "
                "Set XDG_CACHE_HOME to a folder that you can write to."
            ) from error
