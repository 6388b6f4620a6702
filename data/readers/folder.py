"""The files below a folder, in an order that never varies, and the records of loose images."""

import json
import os
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing

from mocofast.data.labels import FOLDER
from mocofast.data.readers.kinds import folder_of, is_image
from mocofast.data.readers.records import Listing, Record
from mocofast.data.readers.table import metadata_records


def walk(
    folder: str, listing: Listing, prefix: str = "", above: tuple[str, ...] = ()
) -> Iterator[str]:
    """Each file's path below the folder. Links are followed, and a cycle of them ends."""
    if (real := os.path.realpath(folder)) in above:
        return
    listing.watch(folder)
    for name, is_folder in listing.store.entries(folder, listing.scratch):
        if name.startswith(".") or name == "lost+found":
            continue
        if is_folder is None and not is_image(name):
            listing.watch(os.path.join(folder, name))  # It may come back as a folder.
        if is_folder:
            yield from walk(os.path.join(folder, name), listing, f"{prefix}{name}/", (*above, real))
        elif is_folder is None and "." not in name:
            listing.ignored.add("dangling links, perhaps to folders")
        else:
            yield prefix + name


def image_records(names: Iterable[str], tables: list[str], listing: Listing) -> Iterator[Record]:
    """With the fields that the `tables` beside them have, which may be too many for memory."""
    with closing(sqlite3.connect(listing.scratch / "metadata")) as rows:
        rows.execute("create table rows (name blob primary key, fields text)")
        for table in tables:
            listing.watch(path := listing.place.path(table))
            with listing.store.open(path) as stream:
                for name, fields, _ in metadata_records(stream, table, listing):
                    row = os.fsencode(name), json.dumps(fields)
                    rows.execute("insert or replace into rows values (?, ?)", row)
        for name in names:
            fields, query = {FOLDER: "./" + folder_of(name)}, "select fields from rows where name=?"
            if tables and (found := rows.execute(query, [os.fsencode(name)]).fetchone()):
                fields = json.loads(found[0]) | fields
            yield Record(name, fields)
