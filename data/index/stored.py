"""An index's stored form, which is in docs/formats.md: writing version 2, and reading 1 as well."""

import hashlib
import os
from collections.abc import Iterable
from typing import Any

import numpy as np

from mocofast.data.index.blocks import ROWS, Blocks, Row, append_block
from mocofast.data.index.columns import Column
from mocofast.data.labels import MOST_CLASSES, Labeller
from mocofast.data.progress import Progress
from mocofast.data.readers.records import Listing, Record, Shard
from mocofast.data.spill import batched

FORMAT_VERSION = 2

Stored = dict[str, Any]


def write_columns(records: Iterable[Record], listing: Listing) -> tuple[Stored, dict[str, Column]]:
    """The index's plain values, and its tensors, which lie in the listing's scratch folder."""
    columns: dict[str, Column] = {}

    def column(name: str, dtype: Any) -> Column:
        columns[name] = Column(listing.scratch / name, dtype)
        return columns[name]

    try:
        samples = column("samples", np.uint8), column("sample_ends", np.int64)
        provisional = column("provisional", np.int32)
        labeller, digest = Labeller(), hashlib.sha256()
        for block in batched(Progress("indexing", "images").count(records), ROWS):
            names = [record.name for record in block]
            separator = "\0" if len(provisional) else ""
            digest.update(os.fsencode(separator + "\0".join(names)))
            append_block(*samples, names, [record.span or () for record in block])
            provisional.append([labeller.number(record) for record in block])

        classes, numbers = _number_classes(labeller.names())
        labels = column("labels", numbers.dtype)
        for chunk in columns.pop("provisional").chunks():
            labels.append(numbers[chunk])
        if labeller.has_too_many:
            listing.notes.append(f"There are over {MOST_CLASSES:,} classes, so none is kept.")

        watched = column("watched", np.uint8), column("watched_ends", np.int64)
        for rows in batched(listing.watched, ROWS):
            append_block(*watched, [path for path, _ in rows], [stamp for _, stamp in rows])
        stamps = [(shard.size, shard.modified_ns) for shard in listing.shards]
        column("shard_stamps", np.int64).append(stamps)
    finally:
        for each in columns.values():
            each.close()
    plain = {
        "format_version": FORMAT_VERSION,
        "names_digest": digest.hexdigest(),
        "classes": classes,
        "shards": [shard.name for shard in listing.shards],
        "ignored": dict(listing.ignored.most_common()),
        "notes": listing.notes,
    }
    return plain, columns


def _number_classes(names: list[str]) -> tuple[list[str], np.ndarray]:
    """The sorted classes, and each name's number among them, in the smallest type that fits."""
    classes = sorted(set(names) - {""})
    numbers = {name: number for number, name in enumerate(classes)}
    dtype = np.min_scalar_type(-max(1, len(classes)))
    return classes, np.array([numbers.get(name, -1) for name in names], dtype)


class _Version1Samples:
    def __init__(self, stored: Stored) -> None:
        self._names, self._ends = stored["names"].numpy(), stored["name_ends"].numpy()
        self._spans = stored["spans"].numpy()

    def __getitem__(self, sample: int) -> Row:
        start, end = self._ends[sample : sample + 2]
        span = self._spans[sample].tolist() if len(self._spans) else []
        return os.fsdecode(self._names[start:end].tobytes()), span


def sample_table(stored: Stored) -> Blocks | _Version1Samples:
    """Each sample's name and span. A loose file's span is empty."""
    if stored["format_version"] == 1:
        return _Version1Samples(stored)
    return Blocks(stored["samples"], stored["sample_ends"])


def recorded_shards(stored: Stored) -> list[Shard | None]:
    """As they were when they were listed. Version 1 did not record that."""
    if stored["format_version"] == 1:
        return [None] * len(stored["shards"])
    stamps = stored["shard_stamps"].view(-1, 2).tolist()
    return [Shard(name, *stamp) for name, stamp in zip(stored["shards"], stamps, strict=True)]
