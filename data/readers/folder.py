"""Listing the files below a folder in a deterministic order, and making records of loose images."""

import os
from collections.abc import Iterable, Iterator
from functools import lru_cache

from mocofast.data.labels.labels import FOLDER
from mocofast.data.readers.kinds import folder_of, is_image
from mocofast.data.readers.metadata import with_metadata
from mocofast.data.readers.records import Listing, Record


def walk(
    folder: str, listing: Listing, prefix: str = "", above: tuple[str, ...] = ()
) -> Iterator[str]:
    """Yield `prefix` plus the relative path of every file below `folder`, in sorted order.

    Hidden files are skipped. Symbolic links are followed, except into the folders `above` this one,
    which would be a cycle.
    """
    if (real := os.path.realpath(folder)) in above:
        return
    listing.watch(folder)
    for name, is_folder in listing.store.entries(folder, listing.scratch):
        if name[0] == "." or name == "lost+found":
            continue
        if is_folder:
            yield from walk(os.path.join(folder, name), listing, f"{prefix}{name}/", (*above, real))
            continue
        if is_folder is None and not is_image(name):
            # A dangling link may later point to a folder again, so watch it.
            listing.watch(os.path.join(folder, name))
            if "." not in name:
                listing.ignored.add("dangling links, perhaps to folders")
                continue
        yield prefix + name


def image_records(names: Iterable[str], tables: list[str], listing: Listing) -> Iterator[Record]:
    fields_in = lru_cache(lambda folder: {FOLDER: "./" + folder})
    records = (Record(name, fields_in(folder_of(name))) for name in names)
    return with_metadata(records, tables, listing)
