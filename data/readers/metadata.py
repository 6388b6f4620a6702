"""Joining a `metadata.csv` or `metadata.jsonl` to the loose images or the archives beside it."""

from collections.abc import Iterable, Iterator
from itertools import chain, groupby
from operator import itemgetter

from mocofast.data.labels.labels import FOLDER, merged
from mocofast.data.readers.kinds import folder_of
from mocofast.data.readers.records import Listing, Record
from mocofast.data.readers.table import metadata_records
from mocofast.data.spill import sorted_on_disk

# A table's row has this in place of an image's position, so that it sorts before its image.
_ROW = -1


def with_metadata(
    records: Iterable[Record], tables: list[str], listing: Listing
) -> Iterator[Record]:
    """Add to each record the fields of the metadata rows that name it, keeping the order."""
    if not tables:
        return iter(records)
    folders = sorted(map(folder_of, tables), key=len, reverse=True)

    def name_in_table(record: Record) -> str:
        """Return the name by which a metadata table refers to the record's image.

        For an archive's member, that is its path as if the archive were unpacked beside the table.
        """
        if not record.span:
            return record.name
        return next(filter(record.fields[FOLDER].startswith, folders), "") + record.name

    # Join by sorting on disk, since the tables may be too large for memory.
    rows = ((row.name, _ROW, at, row) for at, row in enumerate(_rows(tables, listing)))
    images = ((name_in_table(each), at, at, each) for at, each in enumerate(records))
    by_name = sorted_on_disk(chain(rows, images), listing.scratch)
    return (record for _, record in sorted_on_disk(_joined(by_name, listing), listing.scratch))


def _rows(tables: list[str], listing: Listing) -> Iterator[Record]:
    for table in tables:
        listing.watch(path := listing.place.path(table))
        with listing.store.open(path) as stream:
            yield from metadata_records(stream, table, listing)


def _joined(
    by_name: Iterable[tuple[str, int, int, Record]], listing: Listing
) -> Iterator[tuple[int, Record]]:
    has_rows = has_own_fields = False
    for name, group in groupby(by_name, itemgetter(0)):
        stated: dict[str, str] = {}
        images = 0
        for _, position, _, record in group:
            if position == _ROW:
                stated = merged(stated, record.fields)
                continue
            images += 1
            is_described = bool(stated.keys() - {FOLDER})
            has_rows |= is_described
            has_own_fields |= len(record.fields) > 1
            if is_described and images > 1:
                listing.doubt = (
                    f"Its metadata table names {name}, and several archives hold such a file. "
                    "Put each archive's rows into a metadata.csv inside it."
                )
            yield position, record._replace(fields=merged(stated, record.fields))
    # Shards with labels of their own may lie beside a table that is about something else.
    if not (has_rows or has_own_fields or listing.doubt):
        listing.doubt = "Its metadata table describes no image. Mend it, or set --label_column."
