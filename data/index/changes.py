"""Shards that are no longer as their index has them: a packed folder's, or a run's."""

import glob
import os
from bisect import bisect_left

import numpy as np

from mocofast.data.images.errors import ShardRewritten, UnusableImage
from mocofast.data.index.index import Index
from mocofast.data.parallel.workers import map_in_threads
from mocofast.data.readers.kinds import PACKED_INDEX, is_archive
from mocofast.data.source import READS_AT_ONCE
from mocofast.data.store import NOTHING
from mocofast.errors import UsageError

# A copy gives every shard a new time. Each read checks its own place, so a sample is enough here.
_MOST_INSPECTED_SHARDS, _READS_PER_SHARD, _MOST_NAMED = 64, 4, 5


def check_shards(index: Index) -> list[str]:
    """Notes on the shards that were added, changed or lost. A rewritten one is refused."""
    place, names = index.place, index.stored["shards"]
    missing, changed, suspects = [], [], []
    versions = map_in_threads(place.store.stamp, index.shards, READS_AT_ONCE)
    for number, (now, (size, stamp)) in enumerate(
        zip(versions, index.stored["shard_stamps"], strict=True)
    ):
        if now == NOTHING:
            missing.append(names[number])
        elif (now.size, now.modified_ns or now.tag) != (size, stamp):
            has_changed = bool(size) and (now.size != size or not index.has_moved)
            changed += [names[number]] * has_changed
            suspects.append((has_changed, now.modified_ns, number))

    inspected = [number for *_, number in sorted(suspects, reverse=True)[:_MOST_INSPECTED_SHARDS]]
    in_place = map_in_threads(lambda number: _is_in_place(index, number), inspected, READS_AT_ONCE)
    if rewritten := [names[n] for n, is_in in zip(inspected, in_place, strict=True) if not is_in]:
        remedy = (
            "pack the dataset again" if place.kind == "pack" else "start a run in another --out"
        )
        raise UsageError(
            f"In {place.root}, {_some(rewritten)} was cut or rewritten after it was indexed. "
            f"Restore it, or {remedy}."
        )

    notes = []
    if missing:
        notes.append(f"{place.root} has lost {_some(missing)}. Those images are unusable.")
    if changed:
        notes.append(f"{_some(changed)} changed after indexing. New images in it are not used.")
    is_listable = place.kind == "pack" and not place.root.startswith("http")
    everything = os.path.join(glob.escape(place.path("")), "**")
    files = map(os.path.basename, place.store.glob(everything) if is_listable else [])
    if added := list(set(filter(is_archive, files)) - set(names)):
        notes.append(
            f"{_some(added)} was added to {place.root} after it was packed, and is not used. "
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
        except UnusableImage as error:  # Any other kind is reported for the image.
            if isinstance(error, ShardRewritten):
                return False
    return True


def _some(names: list[str]) -> str:
    more = f" and {len(names) - _MOST_NAMED:,} more" if len(names) > _MOST_NAMED else ""
    return ", ".join(sorted(names)[:_MOST_NAMED]) + more
