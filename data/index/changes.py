"""Shards that are no longer as their index has them: a packed folder's, or a run's."""

import os
from bisect import bisect_left
from pathlib import Path

import numpy as np

from mocofast.data.images.errors import ShardRewritten, UnusableImage
from mocofast.data.index.index import Index
from mocofast.data.index.stored import recorded_shards
from mocofast.data.readers.kinds import ARCHIVE_SUFFIXES, PACKED_INDEX
from mocofast.data.readers.records import Shard
from mocofast.errors import UsageError

# A copy gives every shard a new time. Each read checks its own place, so a sample is enough here.
_MOST_INSPECTED_SHARDS, _READS_PER_SHARD = 64, 4
_MOST_NAMED = 5


def check_shards(index: Index) -> list[str]:
    """Notes on the shards that were added or lost. A rewritten one is refused."""
    missing, suspects = [], []
    for number, then in enumerate(recorded_shards(index.record)):
        try:
            now = Shard.at(index.root, index.shards[number])
        except OSError:
            missing.append(index.shards[number])
            continue
        if now != then:
            has_other_size = then is not None and now.size != then.size
            suspects.append((has_other_size, now.modified_ns, number))

    rewritten, resized = [], []
    for has_other_size, _, number in sorted(suspects, reverse=True)[:_MOST_INSPECTED_SHARDS]:
        if not _is_in_place(index, number):
            rewritten.append(index.shards[number])
        elif has_other_size:
            resized.append(index.shards[number])
    if rewritten:
        remedy = (
            "or pack the dataset again" if index.is_packed else "or start a run in another --out"
        )
        raise UsageError(
            f"In {index.root}, {_some(rewritten)} was cut or rewritten after it was indexed. "
            f"Restore it, {remedy}."
        )

    notes = []
    if missing:
        notes.append(f"{index.root} has lost {_some(missing)}. Those images are unusable.")
    if resized:
        notes.append(f"{_some(resized)} changed in size after indexing. New images are not used.")
    if index.is_packed and (added := _added(index.root, index.shards)):
        notes.append(
            f"{_some(added)} was added to {index.root} after it was packed, and is not used. "
            f"Pack the whole dataset again, or delete {PACKED_INDEX} to use every shard."
        )
    return notes


def _is_in_place(index: Index, shard: int) -> bool:
    first, end = (
        bisect_left(range(len(index)), number, key=lambda sample: index.locate(sample)[1][0])
        for number in (shard, shard + 1)
    )
    for sample in np.linspace(first, end - 1, min(end - first, _READS_PER_SHARD), dtype=int):
        try:
            index.read(sample)
        except ShardRewritten:
            return False
        except UnusableImage:  # That is reported for the image.
            continue
    return True


def _added(root: Path, known: list[str]) -> list[str]:
    archives = {
        os.path.relpath(os.path.join(folder, name), root)
        for folder, _, names in os.walk(root)
        for name in names
        if name.lower().endswith(ARCHIVE_SUFFIXES) and not name.startswith(".")
    }
    return sorted(archives - set(known))


def _some(names: list[str]) -> str:
    more = f" and {len(names) - _MOST_NAMED:,} more" if len(names) > _MOST_NAMED else ""
    return ", ".join(sorted(names)[:_MOST_NAMED]) + more
