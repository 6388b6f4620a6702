"""List files and tables: a path and an optional label on each line, or a CSV or TSV."""

import os
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import chain, islice
from pathlib import Path

from mocofast.data.column_names import label_text
from mocofast.data.readers.kinds import is_image, is_url
from mocofast.data.readers.records import Listing, Record, folder_of, reading
from mocofast.data.readers.table_layout import FirstLines, Layout
from mocofast.data.readers.table_rows import Row, read_lines, split_rows
from mocofast.errors import UsageError

_SURVEYED_LINES = 200


def list_records(file: Path, listing: Listing) -> Iterator[Record]:
    listing.watch(file)
    with reading(file), file.open(encoding="utf-8-sig", errors="surrogateescape") as text:
        lines = read_lines(text, file)
        head = list(islice(lines, _SURVEYED_LINES))
        while head and not any(map(str.strip, head)):
            head = list(islice(lines, _SURVEYED_LINES))
        first_lines = FirstLines(file, head)
        layout = first_lines.layout()
        listing.notes += layout.notes()
        rows = split_rows(chain(head, lines), layout.delimiter, file)
        yield from _records(islice(rows, layout.first_row, None), layout, first_lines, listing)


def _records(
    rows: Iterable[Row], layout: Layout, first_lines: FirstLines, listing: Listing
) -> Iterator[Record]:
    file, path_at, label_at = first_lines.file, layout.path, layout.label
    expects_suffix = first_lines.paths_have_suffixes(layout)
    from_windows = not first_lines.backslash_is_a_letter
    if label_at is None and layout.header is None and path_at == 0:
        label_at = 1  # A label is optional, so the first lines may all lack it.
    width = len(layout.header) if layout.header else max(path_at, label_at or 0) + 1

    @lru_cache(maxsize=1 << 16)
    def absolute(folder: str) -> str:
        return os.path.normpath(os.path.join(file.parent, folder)).rstrip("/") + "/"

    for row in rows:
        name = row[path_at] if path_at < len(row) else ""
        looks_like_path = is_image(name) and not name.startswith("#")
        if not name or (expects_suffix and not looks_like_path and not first_lines.exists(name)):
            listing.ignored.add("lines that name no image")
            continue
        if "://" in name and is_url(name):
            raise UsageError(
                f"{file} lists URLs, such as {name}. Download them first, or give the URL of "
                "their folder to `mocofast data pack`."
            )
        if len(row) > width and any(row[width:]):
            raise UsageError(
                f"A line of {file} has more than {width} columns: {row}. Put quotation marks "
                "around a cell that holds the delimiter, or name all columns in a header line."
            )
        name = os.path.normpath(name.replace("\\", "/") if from_windows else name)
        label = label_text(row[label_at]) if label_at is not None and label_at < len(row) else ""
        yield Record(name, label or None, absolute(folder_of(name)))
