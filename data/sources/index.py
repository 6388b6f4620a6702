"""The memory-mapped index of a dataset: built once, cached, and pinned by each run."""

import hashlib
import os
import pickle
import stat
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch

from mocofast.data.images.errors import UnusableImage
from mocofast.data.randomness import Ints
from mocofast.data.sources.listing import IMAGE_SUFFIXES, Listing, list_images
from mocofast.errors import UsageError
from mocofast.files import atomic_write

FORMAT_VERSION = 1
PACKED_INDEX = "mocofast-index.pt"
_SAMPLED_FILES = 16
_COARSEST_CLOCK_NS = 2_000_000_000


class Index:
    """Sample `i`'s name, label and bytes. The record's format is in docs/formats.md."""

    def __init__(self, record: dict[str, Any], source: Path) -> None:
        self.record, self.source = record, source
        self.root = source if source.is_dir() else source.parent
        self.classes: list[str] = record["classes"]
        self.labels: Ints = record["labels"].numpy()
        self._names, self._name_ends = record["names"].numpy(), record["name_ends"].numpy()
        self._spans = record["spans"].numpy()

    @classmethod
    def of(cls, listing: Listing, source: Path) -> "Index":
        names = [os.fsencode(name) for name in listing.names]
        classes = sorted(set(listing.labels) - {""})
        numbers = {label: number for number, label in enumerate(classes)}
        record = {
            "format_version": FORMAT_VERSION,
            "source": str(source),
            "names": torch.frombuffer(bytearray().join(names), dtype=torch.uint8),
            "name_ends": torch.from_numpy(np.cumsum([0, *map(len, names)])),
            "names_digest": hashlib.sha256(b"\0".join(names)).hexdigest(),
            "classes": classes,
            "labels": torch.from_numpy(np.array([numbers.get(n, -1) for n in listing.labels])),
            "shards": listing.shards,
            "spans": torch.from_numpy(np.array(listing.spans, np.int64).reshape(-1, 3)),
            "watched": listing.watched,
            "listed_at": time.time_ns(),
        }
        index = cls(record, source)
        record["probes"] = index.sample_digests()
        return index

    @classmethod
    def load(cls, file: Path, source: Path) -> "Index":
        try:
            record = torch.load(file, mmap=True, weights_only=True)
        except (RuntimeError, pickle.UnpicklingError) as error:
            raise UsageError(f"The index {file} is damaged. Restore or delete it.") from error
        if record["format_version"] > FORMAT_VERSION:
            raise UsageError(f"{file} was written by a newer mocofast. Upgrade to read it.")
        return cls(record, source)

    def save(self, file: Path) -> None:
        with atomic_write(file) as stream:
            torch.save(self.record, stream)

    def __len__(self) -> int:
        return len(self.labels)

    def name(self, sample: int) -> str:
        start, end = self._name_ends[sample : sample + 2]
        return os.fsdecode(self._names[start:end].tobytes())

    def path(self, sample: int) -> str:
        """Where the sample is, for people to read."""
        shard = self.record["shards"][self._spans[sample, 0]] if len(self._spans) else ""
        return os.path.join(self.root, shard, self.name(sample))

    def read(self, sample: int) -> bytes:
        if len(self._spans):
            shard, offset, size = self._spans[sample].tolist()
            file = os.path.join(self.root, self.record["shards"][shard])
        else:
            file, offset, size = os.path.join(self.root, self.name(sample)), 0, -1
        try:
            # Opening a named pipe would wait for ever.
            if not stat.S_ISREG(os.stat(file).st_mode):
                raise UnusableImage("not a regular file")
            with open(file, "rb") as stream:
                stream.seek(offset)
                return stream.read(size)
        except OSError as error:
            reason = "a dangling link" if os.path.islink(file) else f"cannot read: {error.strerror}"
            raise UnusableImage(reason) from error

    def sample_digests(self) -> list[str]:
        """Digests of a few evenly spaced files as they are now; empty for an unreadable one."""
        digests = []
        for sample in np.unique(np.linspace(0, len(self) - 1, _SAMPLED_FILES).astype(int)):
            try:
                digests.append(hashlib.sha256(self.read(sample)).hexdigest()[:16])
            except UnusableImage:
                digests.append("")
        return digests

    def is_stale(self) -> bool:
        # A change just before the listing could share its time stamp with one just after.
        settled = self.record["listed_at"] - _COARSEST_CLOCK_NS
        for path, modified in self.record["watched"].items():
            unchanged = os.path.exists(path) and os.stat(path).st_mtime_ns == modified
            if modified > settled or not unchanged:
                return True
        return False


def resolve_source(path: str | Path) -> Path:
    if not str(path):
        raise UsageError("No dataset was given. Set --data.path to a folder of images.")
    source = Path(os.path.abspath(os.path.expanduser(path)))
    if not source.exists():
        raise UsageError(
            f"{path} does not exist. Give a folder of images or tar shards, or a list."
        )
    return source


def open_index(path: str | Path) -> Index:
    """The index of `path`, from the cache unless the dataset has changed."""
    source = resolve_source(path)
    if (source / PACKED_INDEX).is_file():
        return Index.load(source / PACKED_INDEX, source)
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "mocofast")
    file = cache / f"{hashlib.sha256(bytes(source)).hexdigest()[:32]}.pt"
    if file.exists():
        cached = Index.load(file, source)
        if not cached.is_stale():
            return cached

    started = time.time_ns()
    listing = list_images(source)
    if not listing.names:
        raise UsageError(
            f"{path} holds no images. Give a folder with {', '.join(IMAGE_SUFFIXES)} files "
            "or uncompressed .tar shards, or a text file with one path a line."
        )
    index = Index.of(listing, source)
    index.record["listed_at"] = started
    try:
        index.save(file)
    except OSError as error:
        raise UsageError(
            f"Cannot cache the index in {cache}: {error.strerror}. "
            "Set XDG_CACHE_HOME to a folder that you can write to."
        ) from error
    return Index.load(file, source)
