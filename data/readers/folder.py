"""The files below a folder, in an order that never varies, and the records of loose images."""

import os
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import chain, groupby
from operator import itemgetter

from mocofast.data.labels import FOLDER, merged
from mocofast.data.readers.kinds import folder_of, is_image
from mocofast.data.readers.records import Listing, Record
from mocofast.data.readers.table import metadata_records
from mocofast.data.spill import sorted_on_disk


def walk(
    folder: str, listing: Listing, prefix: str = "", above: tuple[str, ...] = ()
) -> Iterator[str]:
    """Each file's path below the folder. Links are followed, and a cycle of them ends."""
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
            listing.watch(os.path.join(folder, name))  # It may come back as a folder.
            if "." not in name:
                listing.ignored.add("dangling links, perhaps to folders")
                continue
        yield prefix + name


def image_records(names: Iterable[str], tables: list[str], listing: Listing) -> Iterator[Record]:
    fields_in = lru_cache(lambda folder: {FOLDER: "./" + folder})
    records = (Record(name, fields_in(folder_of(name))) for name in names)
    if not tables:
        return records
    # A join by sorting, since the tables may be too large for memory. Their rows come first.
    numbered = enumerate(chain(_rows(tables, listing), records))
    by_name = sorted_on_disk(((each.name, at, each) for at, each in numbered), listing.scratch)
    return (record for _, record in sorted_on_disk(_joined(by_name, listing), listing.scratch))


def _rows(tables: list[str], listing: Listing) -> Iterator[Record]:
    for table in tables:
        listing.watch(path := listing.place.path(table))
        with listing.store.open(path) as stream:
            yield from metadata_records(stream, table, listing)


def _joined(
    by_name: Iterable[tuple[str, int, Record]], listing: Listing
) -> Iterator[tuple[int, Record]]:
    has_rows = False
    for name, group in groupby(by_name, itemgetter(0)):
        fields: dict[str, str] = {}
        for _, position, record in group:
            fields = merged(fields, record.fields)
            if record.fields.get(FOLDER, "").startswith("./"):  # It is a file, and not a row.
                has_rows |= len(fields) > 1
                yield position, Record(name, fields)
    if not (has_rows or listing.doubt):
        listing.doubt = "Its metadata table describes no image. Mend it, or set --label_column."
