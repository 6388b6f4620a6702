"""List files and tables: a path and an optional label on each line, or a CSV or TSV."""

import csv
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, lru_cache, partial
from itertools import chain, islice
from pathlib import Path
from typing import TextIO

from mocofast.data.sources.columns import (
    ambiguous,
    is_label_name,
    label_column,
    label_text,
    plain,
)
from mocofast.data.sources.kinds import IMAGE_SUFFIXES, is_image, is_url
from mocofast.data.sources.records import Listing, Record, folder_of, reading
from mocofast.errors import UsageError

Row = list[str]

LONGEST_LINE = 1 << 17
_SURVEYED_LINES = 200
_MOST_TITLE_ROWS = 20
# Lines of `path label`, where both may have spaces; and lines that are a path, whatever is in it.
_PATH_THEN_LABEL, _WHOLE_LINES = "path label", "path"
# Of two that fit alike, the first wins.
_DELIMITERS = (_PATH_THEN_LABEL, "\t", ",", ";", "|", " ", _WHOLE_LINES)
_SUFFIX = "|".join(map(re.escape, IMAGE_SUFFIXES))
_LABELLED_LINE = re.compile(rf"([^\t]*(?:{_SUFFIX})) +([^\t,;|].*)", re.IGNORECASE)
_PATH_NAME = re.compile(r"(image|img|file|rel|relative|full)*(path|name|file|image|img|id)s?")


def list_records(file: Path, listing: Listing) -> Iterator[Record]:
    listing.watch(file)
    with reading(file), file.open(encoding="utf-8-sig", errors="surrogateescape") as text:
        lines = _lines(text, file)
        head = list(islice(lines, _SURVEYED_LINES))
        while head and not any(map(str.strip, head)):
            head = list(islice(lines, _SURVEYED_LINES))
        survey = _Survey(file, head)
        layout = survey.layout()
        listing.notes += layout.notes()
        rows = _rows(chain(head, lines), layout.delimiter, file)
        yield from _records(islice(rows, layout.first_row, None), layout, survey, listing)


def _lines(text: TextIO, file: Path) -> Iterator[str]:
    for line in iter(partial(text.readline, LONGEST_LINE), ""):
        if "\0" in line:
            raise UsageError(f"{file} is not UTF-8 text. Save it so, as a list or as CSV UTF-8.")
        if len(line) == LONGEST_LINE:
            raise UsageError(
                f"{file} has a line of over {LONGEST_LINE:,} characters. Give one image a line."
            )
        yield line


def _rows(lines: Iterable[str], delimiter: str, file: Path) -> Iterator[Row]:
    """Without the blank ones."""
    if delimiter in (_PATH_THEN_LABEL, _WHOLE_LINES):
        for line in filter(None, map(str.strip, lines)):
            yield [line] if delimiter == _WHOLE_LINES else _split_after_path(line)
        return
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        for cells in reader:
            if any(row := [cell.strip() for cell in cells]):
                yield row
    except csv.Error as error:
        raise UsageError(
            f"Cannot read line {reader.line_num} of {file}: {error}. Check its quotation marks."
        ) from error


def _split_after_path(line: str) -> Row:
    match = None if is_image(line) else _LABELLED_LINE.fullmatch(line)
    if match is None:
        return [line]
    path, rest = match.groups()
    # `golden retriever` is one label, but `1 0 1` is three columns.
    return (
        [path, *rest.split()] if " " in rest and re.fullmatch(r"[-\d. ]+", rest) else [path, rest]
    )


@dataclass(frozen=True)
class _Layout:
    delimiter: str
    titles: list[Row]  # The rows before the first image. One of them may be the header.
    header: Row | None
    path: int
    label: int | None

    @property
    def first_row(self) -> int:
        return len(self.titles)

    def notes(self) -> list[str]:
        """Whatever was a guess."""
        notes = []
        skipped = len(self.titles) - (self.header is not None)
        if skipped:
            notes.append(
                f"{skipped} of the list's first lines name no image, and are taken as a title."
            )
        if self.header is not None:
            used = (self.path, self.label)
            if unused := [name for at, name in enumerate(self.header) if name and at not in used]:
                notes.append(f"The list's columns {', '.join(map(repr, unused))} are ignored.")
            if self.label is not None and not is_label_name(self.header[self.label]):
                notes.append(
                    f"The list's column {self.header[self.label]!r} is taken as the label."
                )
        return notes


class _Survey:
    """Finds a list's layout from its first lines, by which of their cells name images."""

    def __init__(self, file: Path, lines: list[str]) -> None:
        self.file, self._lines = file, lines
        self._exists = cache(self.exists)
        self._delimiter = max(_DELIMITERS, key=self._fit)
        self._rows = self._split(self._delimiter)

    def exists(self, cell: str) -> bool:
        spellings = {cell, cell.replace("\\", "/")}
        return any(os.path.isfile(os.path.join(self.file.parent, each)) for each in spellings)

    def _is_path(self, cell: str) -> bool:
        return (is_image(cell) and not cell.startswith("# ")) or self._exists(cell)

    def _split(self, delimiter: str) -> list[Row]:
        rows: list[Row] = []
        with suppress(UsageError):  # The wrong delimiter, or the lines end inside a quoted cell.
            rows.extend(_rows(self._lines, delimiter, self.file))
        return rows

    def _fit(self, delimiter: str) -> tuple[int, int, bool]:
        rows = self._split(delimiter)
        has_header = any(len(row) > 1 and any(map(_is_path_name, row)) for row in rows[:1])
        return (
            sum(any(map(self._exists, row)) for row in rows),
            sum(any(map(is_image, row)) for row in rows),
            has_header and delimiter != " ",
        )

    @property
    def backslash_is_a_letter(self) -> bool:
        cells = (cell for row in self._rows for cell in row if "\\" in cell)
        return any(os.path.isfile(os.path.join(self.file.parent, cell)) for cell in cells)

    def layout(self) -> _Layout:
        rows = self._rows
        first = next((at for at, row in enumerate(rows) if any(map(self._is_path, row))), None)
        if first is None or first > _MOST_TITLE_ROWS:
            # Nothing looks like an image. The check before the first step will say why.
            first = int(any(_is_path_name(cell) for row in rows[:1] for cell in row))
        titles, body = rows[:first], rows[first:]
        width = max((at + 1 for row in body for at, cell in enumerate(row) if cell), default=1)
        header = self._header(titles, body, width)
        names = _column_names(header, width)
        path = self._path_column(body, names, has_header=header is not None)

        others = [
            name for at, name in enumerate(names) if at != path and _may_hold_labels(body, at, name)
        ]
        if header is None:
            remedy = "Add a header line that names one column `path` and one `label`."
        else:
            remedy = "Call only that one `label`, or delete the others."
        label = label_column(others, self.file, remedy)
        return _Layout(self._delimiter, titles, header, path, names.index(label) if label else None)

    def _header(self, titles: list[Row], body: list[Row], width: int) -> Row | None:
        """The last row that has a familiar name, or else the last that fits the columns."""
        fitting = list(filter(None, (self._as_header(row, body, width) for row in titles)))
        familiar = [row for row in fitting if any(map(_is_path_name, row))]
        familiar = familiar or [row for row in fitting if any(map(is_label_name, row))]
        return (familiar or fitting)[-1] if fitting else None

    def _as_header(self, header: Row, body: list[Row], width: int) -> Row | None:
        if self._delimiter == _PATH_THEN_LABEL and width > 1:
            header = header[0].lstrip("# ").split()
            return header if len(header) == width else None
        if len(header) == width - 1:  # R leaves out the name of its column of row names.
            header = ["", *header]
        # A title has nothing above the later columns. pandas leaves only the first one unnamed.
        filled = [at for at in range(1, width) if _column(body, at)]
        return header if len(header) >= width and all(header[at] for at in filled) else None

    def _path_column(self, body: list[Row], names: Row, has_header: bool) -> int:
        places = range(len(names))
        for test in (self._exists, is_image):
            counts = [sum(map(test, _column(body, at))) for at in places]
            if candidates := [at for at in places if 2 * counts[at] > max(counts)]:
                break
        else:
            candidates = [at for at in places if _is_path_name(names[at])] or [0]
        candidates = [at for at in candidates if plain(names[at]) == "path"] or candidates
        if len(candidates) > 1:
            remedy = "Call that one `path`" + ("." if has_header else ", in a header line.")
            raise ambiguous("path", [names[at] for at in candidates], self.file, remedy)
        return candidates[0]

    def paths_have_suffixes(self, layout: _Layout) -> bool:
        cells = _column(self._rows[layout.first_row :], layout.path)
        others = [cell for cell in cells if not is_image(cell)]
        return len(cells) - len(others) > sum(map(self._exists, others))


def _is_path_name(name: str) -> bool:
    return _PATH_NAME.fullmatch(plain(name)) is not None


def _column(rows: list[Row], at: int) -> list[str]:
    return [row[at] for row in rows if at < len(row) and row[at]]


def _may_hold_labels(rows: list[Row], at: int, name: str) -> bool:
    cells = _column(rows, at)
    return not all(map(is_image, cells)) if cells else is_label_name(name)


def _column_names(header: Row | None, width: int) -> Row:
    if header is None:
        return [f"column {number}" for number in range(1, width + 1)]
    return header


def _records(
    rows: Iterable[Row], layout: _Layout, survey: _Survey, listing: Listing
) -> Iterator[Record]:
    file, path_at, label_at = survey.file, layout.path, layout.label
    expects_suffix = survey.paths_have_suffixes(layout)
    from_windows = not survey.backslash_is_a_letter
    if label_at is None and layout.header is None and path_at == 0:
        label_at = 1  # A label is optional, so the first lines may all lack it.
    width = len(layout.header) if layout.header else max(path_at, label_at or 0) + 1

    @lru_cache(maxsize=1 << 16)
    def absolute(folder: str) -> str:
        return os.path.normpath(os.path.join(file.parent, folder)).rstrip("/") + "/"

    for row in rows:
        name = row[path_at] if path_at < len(row) else ""
        looks_like_path = is_image(name) and not name.startswith("#")
        if not name or (expects_suffix and not looks_like_path and not survey.exists(name)):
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
