"""Reading list files and tables, which give an image's path on each line, perhaps with labels.

This includes a `metadata.csv` or `metadata.jsonl` that lies beside the images.
"""

import json
import os
from collections.abc import Iterator
from functools import lru_cache
from itertools import chain, islice
from typing import IO, Any

from mocofast.base.errors import UsageError
from mocofast.base.urls import is_url
from mocofast.data.labels.labels import FOLDER, label_text
from mocofast.data.readers.kinds import folder_of, is_image
from mocofast.data.readers.records import Listing, Record
from mocofast.data.readers.table_layout import FirstLines
from mocofast.data.readers.table_rows import read_lines, split_rows, storable

_SURVEYED_LINES, _MOST_REQUESTS = 200, 32


def table_records(stream: IO[bytes], file: str, folder: str, listing: Listing) -> Iterator[Record]:
    """Yield a record for each line of a list or table that names an image.

    `file` is the table's name, for messages. The paths in it are relative to `folder`, which is
    itself relative to the dataset's root.
    """
    requests = iter(range(_MOST_REQUESTS))

    def exists(cell: str) -> bool:
        if not is_url(path := listing.place.path(folder + cell)):
            return os.path.isfile(path)
        may_ask = is_image(cell) and not is_url(cell) and next(requests, None) is not None
        return may_ask and listing.store.is_file(path)

    @lru_cache(maxsize=1 << 16)
    def absolute(name: str) -> str:
        return os.path.normpath(listing.place.path(name)).rstrip("/") + "/"

    lines = read_lines(stream, file)
    while (head := list(islice(lines, _SURVEYED_LINES))) and not any(map(str.strip, head)):
        continue
    first_lines = FirstLines(file, head, exists, is_local=not is_url(listing.place.root))
    layout, from_windows = first_lines.layout(), not first_lines.backslash_is_a_letter
    if titles := layout.first_row - layout.has_header:
        listing.notes.append(f"{titles} first lines of {file} name no image, and are its title.")
    columns = [(at, name) for at, name in enumerate(layout.names) if name]
    rows, width = split_rows(chain(head, lines), layout.delimiter, file), len(layout.names)
    path_at, suffix, text_of = layout.path, layout.suffix, lru_cache(1 << 16)(label_text)

    for row in islice(rows, layout.first_row, None):
        name = row[path_at] if path_at < len(row) else ""
        is_remote = "://" in name and is_url(storable(name, file))
        looks_like_path = is_image(name) and name[0] != "#"
        if not (looks_like_path or (name and (not layout.has_suffixes or exists(name)))):
            listing.ignored.add("lines that name no image")
            continue
        if len(row) > width and any(row[width:]):
            raise UsageError(
                f"A line of {file} has more than {width} columns: {row}. Put quotation marks "
                "around a cell that holds the delimiter, or name all columns in a header line."
            )
        if not is_remote:
            name = os.path.normpath(folder + (name.replace("\\", "/") if from_windows else name))
        fields = {FOLDER: absolute(folder_of(name))}
        for at, column in columns:
            fields[column] = text_of(row[at]) if at < len(row) else ""
        yield Record(name + suffix, fields)


def json_fields(text: str | bytes) -> dict[str, str]:
    row: Any = json.loads(text)
    return {name: label_text(cell) for name, cell in row.items()} if isinstance(row, dict) else {}


def metadata_records(stream: IO[bytes], name: str, listing: Listing) -> Iterator[Record]:
    """Yield a record for each row of a `metadata.csv` or `metadata.jsonl`.

    A broken file does not raise, but sets `listing.doubt`. That stops evaluation, which needs the
    labels, and lets pretraining go on.
    """
    try:
        if name.endswith(".csv"):
            yield from table_records(stream, name, folder_of(name), listing)
            return
        for fields in map(json_fields, filter(str.strip, read_lines(stream, name))):
            yield Record(os.path.normpath(folder_of(name) + fields.pop("file_name")), fields)
    except (UsageError, ValueError, KeyError) as error:
        cause = f"a line has no {error}" if isinstance(error, KeyError) else str(error).rstrip(".")
        listing.doubt = f"The labels in {name} cannot be read: {cause}."
