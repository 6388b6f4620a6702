"""Finding the shards that have changed since a packed folder or a run indexed them.

A new size, time or ETag only makes a shard a suspect, since copying or touching a file changes its
time or ETag too. The shard's content decides. Every later read is checked as well, so reading a
sample of its images is enough here.
"""

import glob
import os
from bisect import bisect_left
from contextlib import suppress
from functools import partial

import numpy as np

from mocofast.base.errors import UsageError
from mocofast.data.images.errors import ShardRewritten, UnusableImage
from mocofast.data.index.index import Index
from mocofast.data.parallel.workers import map_in_threads
from mocofast.data.readers.kinds import PACKED_INDEX, is_archive
from mocofast.data.source import READS_AT_ONCE
from mocofast.data.store.store import NOTHING

# The most images that are read from all suspect shards together. Every start on a copied dataset
# repeats these reads, so a copied or remote dataset gets fewer.
_MOST_READS, _MOST_REMOTE_OR_COPIED_READS = 4096, 256
_FEWEST_READS_PER_SHARD, _MOST_NAMED = 4, 5


def check_shards(index: Index) -> list[str]:
    """Compare the shards with their index, and return notes on any added, changed or lost ones.

    Raise `UsageError` if a shard was truncated or its indexed images were rewritten.
    """
    place, names = index.place, index.stored["shards"]
    missing, changed, suspects, rewritten = [], [], [], set()
    versions = map_in_threads(place.store.stamp, index.shards, READS_AT_ONCE)
    tags = index.stored.get("shard_tags")  # Tags reveal a rewrite that kept the file's time.
    for number, (now, (size, stamp)) in enumerate(
        zip(versions, index.stored["shard_stamps"], strict=True)
    ):
        has_new_stamp = (now.size, now.modified_ns or now.tag) != (size, stamp)
        if now == NOTHING:
            missing.append(names[number])
        elif now.size < size and now.size < _end_of_images(index, number):
            # The shard is truncated. A test read would not show that, since a server simply refuses
            # a read past the end.
            rewritten.add(number)
        elif has_new_stamp or (tags and now.tag != tags[number]):
            may_hide_a_change = index.checksums is None and not index.has_moved
            has_changed = bool(size) and (now.size != size or may_hide_a_change)
            changed += [names[number]] * has_changed
            suspects.append((has_changed, now.modified_ns, number))

    rewritten |= _rewritten_among(index, [number for *_, number in sorted(suspects, reverse=True)])
    if changed and index.checksums is None:
        rewritten |= set(map(partial(_shard_of, index), index.changed_probes()))
    if rewritten:
        raise _refusal(index, rewritten)

    notes = []
    if missing:
        notes.append(f"{place.root} has lost {_some(missing)}. Those images are unusable.")
    if changed:
        notes.append(f"{_some(changed)} changed after indexing. New images in it are not used.")
    if added := _added_to_pack(index):
        notes.append(
            f"{_some(added)} was added to {place.root} after it was packed, and is not used. "
            f"Pack the whole dataset again, or delete {PACKED_INDEX} to use every shard."
        )
    return notes


def changed_images(before: Index, now: Index) -> int:
    """Count the images whose checksums differ between two indexes that list the same names.

    Return 0 if either index has no checksums, or if their lengths differ.
    """
    if before.checksums is None or now.checksums is None or len(before) != len(now):
        return 0
    return int(np.count_nonzero(before.checksums != now.checksums))


def _rewritten_among(index: Index, suspects: list[int]) -> set[int]:
    """Read a few images from each suspect shard, and return the numbers of the rewritten shards.

    Pass the likeliest suspects first, since the limit on reads may not cover them all.
    """
    is_costly = index.is_remote_shards or index.has_moved
    reads = _MOST_REMOTE_OR_COPIED_READS if is_costly else _MOST_READS
    inspected = suspects[: reads // _FEWEST_READS_PER_SHARD]
    # Every pack in a bucket counts as moved, since it was written elsewhere.
    if index.is_remote_shards and index.has_moved:
        reads = _FEWEST_READS_PER_SHARD * len(inspected)
    samples = [
        sample
        for shard in inspected
        for sample in _spread_over(index, shard, reads // len(inspected))
    ]
    verdicts = map_in_threads(partial(_is_rewritten, index), samples, READS_AT_ONCE)
    return {_shard_of(index, each) for each, is_so in zip(samples, verdicts, strict=True) if is_so}


def _shard_of(index: Index, sample: int) -> int:
    return index.locate(sample)[1][0]


def _spread_over(index: Index, shard: int, count: int) -> list[int]:
    first, end = (
        bisect_left(range(len(index)), number, key=partial(_shard_of, index))
        for number in (shard, shard + 1)
    )
    return list(map(round, np.linspace(first, end - 1, min(end - first, count))))


def _end_of_images(index: Index, shard: int) -> int:
    spans = (index.locate(sample)[1] for sample in _spread_over(index, shard, 2))
    return max((offset + size for _, offset, size in spans), default=0)


def _is_rewritten(index: Index, sample: int) -> bool:
    try:
        index.read(sample)
    except UnusableImage as error:  # Other errors are reported later, when the image is used.
        return isinstance(error, ShardRewritten)
    return False


def _refusal(index: Index, rewritten: set[int]) -> UsageError:
    names, place = [index.stored["shards"][number] for number in rewritten], index.place
    remedy = "pack the dataset again" if place.kind == "pack" else "start a run in another --out"
    return UsageError(
        f"In {place.root}, {_some(names)} was cut or rewritten after it was indexed. "
        f"Restore it, or {remedy}."
    )


def _added_to_pack(index: Index) -> list[str]:
    """Return the names of archives that lie in a packed folder but are not in its index.

    The result is empty if the dataset is not a pack, or if its folder cannot be listed.
    """
    if index.place.kind == "pack":
        with suppress(UsageError):  # A web server cannot list folders, and a bucket may forbid it.
            files = index.place.store.glob(os.path.join(glob.escape(index.place.path("")), "**"))
            archives = set(filter(is_archive, map(os.path.basename, files)))
            return list(archives - set(index.stored["shards"]))
    return []


def _some(names: list[str]) -> str:
    more = f" and {len(names) - _MOST_NAMED:,} more" if len(names) > _MOST_NAMED else ""
    return ", ".join(sorted(names)[:_MOST_NAMED]) + more
