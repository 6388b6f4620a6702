"""Inferring a list file's delimiter, header and columns, by finding the cells that name images."""

import re
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import NamedTuple

from mocofast.base.errors import UsageError
from mocofast.data.labels.labels import is_label_name, plain
from mocofast.data.readers.kinds import IMAGE_SUFFIXES, is_image
from mocofast.data.readers.table_rows import DELIMITERS, PATH_THEN_LABEL, Row, split_rows

_MOST_TITLE_ROWS, _ROWS_TRIED, _COLUMNS_TRIED = 20, 8, 32
_PATHS = re.compile(r"(image|img|file|rel|relative|full)*(path|name|file|image|img|id)s?")
_IDS = re.compile(r".*([a-z](Id|ID|UID)|[ _-](?i:u?id))")  # Such as `patientId` or `study_uid`.


class Layout(NamedTuple):
    delimiter: str
    first_row: int  # The first row of data. Earlier rows are titles, and one may be the header.
    has_header: bool
    names: Row  # The columns' names. A column that holds no labels has an empty name.
    path: int  # The index of the column that holds the paths.
    suffix: str  # The file suffix to append to each path, if the paths lack theirs.
    # Whether the paths have image suffixes. If so, a cell without one is more likely a footer or a
    # folder.
    has_suffixes: bool


class FirstLines:
    def __init__(
        self, file: str, lines: list[str], is_file: Callable[[str], bool], is_local: bool
    ) -> None:
        """Take the first `lines` of a list file, and work out its delimiter.

        If no cell names an image, the cells may be IDs that lack a file suffix. Every column is
        then tried with every suffix, but only if `is_local`, as that takes too many remote
        look-ups.
        """
        self.file, self._lines, self._is_file = file, lines, cache(is_file)
        self._suffix = ""  # If the cells are IDs, the suffix that turns them into file names.
        self._choose_delimiter()
        if is_local and not any(self._is_path(cell) for row in self._rows for cell in row):
            self._suffix = self._suffix_of_ids()
            self._choose_delimiter()

    def _choose_delimiter(self) -> None:
        self._delimiter = max(DELIMITERS, key=self._fit)
        self._rows = self._split(self._delimiter)

    def _suffix_of_ids(self) -> str:
        """Return the file suffix that turns the most cells into names of existing files, or "".

        Only a few rows are tried, spread over the file's first lines.
        """
        cells = set()
        for rows in map(self._split, DELIMITERS):
            for row in rows[:: 1 + len(rows) // _ROWS_TRIED] + rows[-1:]:
                cells.update(row[:_COLUMNS_TRIED])
        found = Counter(filter(None, map(self._missing_suffix, sorted(cells))))
        return max(found, key=found.__getitem__, default="")

    def _exists(self, cell: str) -> bool:
        name = cell + self._suffix
        return self._is_file(name) or self._is_file(name.replace("\\", "/"))

    def _is_path(self, cell: str) -> bool:
        return (is_image(cell) and not cell.startswith("# ")) or self._exists(cell)

    def _split(self, delimiter: str) -> list[Row]:
        rows: list[Row] = []
        # Parsing may fail because the delimiter is wrong, or the lines end inside a quoted cell.
        with suppress(UsageError):
            rows.extend(split_rows(self._lines, delimiter, self.file))
        return rows

    def _fit(self, delimiter: str) -> tuple[int, int, bool]:
        """Score how well a delimiter fits the lines, as a tuple in which higher is better.

        The tuple holds the number of rows that name an existing file, the number of rows with a
        cell that has an image suffix, and whether the first row looks like a header.
        """
        rows = self._split(delimiter)
        has_header = any(len(row) > 1 and _is_header(row) for row in rows[:1])
        return (
            sum(any(map(self._exists, row)) for row in rows),
            sum(any(map(is_image, row)) for row in rows),
            has_header and delimiter != " ",
        )

    @property
    def backslash_is_a_letter(self) -> bool:
        return any(self._is_file(cell) for row in self._rows for cell in row if "\\" in cell)

    def layout(self) -> Layout:
        rows = self._rows
        first = next((at for at, row in enumerate(rows) if any(map(self._is_path, row))), None)
        starts_with_header = any(map(_is_header, rows[:1]))
        if first is None or first > _MOST_TITLE_ROWS:
            # Nothing looks like an image. The check before the first step will say why.
            first = int(starts_with_header)
        elif self._suffix and first and starts_with_header:
            first = 1  # An ID whose file is missing is an unusable image, and not a title.
        titles, body = rows[:first], rows[first:]
        width = max((at + 1 for row in body for at, cell in enumerate(row) if cell), default=1)
        header = self._header(titles, body, width)
        names = [f"column {number}" for number in range(1, max(2, width) + 1)]
        if header:
            names = [
                f"{n} {at + 1}" if n and n in header[:at] else n for at, n in enumerate(header)
            ]
        path = self._path_column(body, names, has_header=header is not None)
        before = _column(body, 0)
        # With no header and at most two columns, the other column is the label, even if the first
        # lines all lack one. A column before the path may be an ID, so it needs a repeated value.
        if not header and width <= 2 and (path == 0 or len(set(before)) < len(before)):
            names[1 - path] = "label"
        for at in range(len(names)):
            if at == path or (_column(body, at) and all(map(is_image, _column(body, at)))):
                names[at] = ""

        cells = _column(body, path)
        bare = [cell for cell in cells if not is_image(cell)]
        has_suffixes = len(cells) - len(bare) > sum(map(self._exists, bare))
        suffix = "" if has_suffixes or not bare else self._suffix or self._missing_suffix(bare[0])
        return Layout(self._delimiter, first, bool(header), names, path, suffix, has_suffixes)

    def _missing_suffix(self, cell: str) -> str:
        endings = ["", *IMAGE_SUFFIXES, *map(str.upper, IMAGE_SUFFIXES)]
        fitting = [ending for ending in endings if self._exists(cell + ending)]
        return fitting[0] if len({ending.lower() for ending in fitting}) == 1 else ""

    def _header(self, titles: list[Row], body: list[Row], width: int) -> Row | None:
        """Return the header among the `titles`, the rows before the data, or None if there is none.

        Of the rows that fit the columns, take the last with a usual name for a path column, or else
        for a label column, or else simply the last.
        """
        fitting = list(filter(None, (self._as_header(row, body, width) for row in titles)))
        familiar = [row for row in fitting if any(map(is_path_name, row))]
        familiar = familiar or [row for row in fitting if any(map(is_label_name, row))]
        return (familiar or fitting)[-1] if fitting else None

    def _as_header(self, header: Row, body: list[Row], width: int) -> Row | None:
        if self._delimiter == PATH_THEN_LABEL and width > 1:
            header = header[0].lstrip("# ").split()
            return header if len(header) == width else None
        if len(header) == width - 1:  # R leaves out the name of its column of row names.
            header = ["", *header]
        # A header names every later column that has data, and a title does not. The first column is
        # exempt, since pandas leaves it unnamed.
        filled = [at for at in range(1, width) if _column(body, at)]
        return header if len(header) >= width and all(header[at] for at in filled) else None

    def _path_column(self, body: list[Row], names: Row, has_header: bool) -> int:
        """Return the index of the column that holds the image paths, or raise if several may.

        Prefer a column whose files exist, then one whose cells have image suffixes, then one whose
        name suggests paths or IDs.
        """
        places = range(len(names))
        # Labels such as 0 and 1 may happen to be image IDs too, so each distinct ID counts once.
        columns = [(set if self._suffix else list)(_column(body, at)) for at in places]
        named = [at for at in places if is_path_name(names[at])]
        ids = [at for at in places if _IDS.fullmatch(names[at])]
        for test in (self._exists, is_image):
            counts = [sum(map(test, cells)) for cells in columns]
            if candidates := [at for at in places if 2 * counts[at] > max(counts)]:
                break
        else:
            candidates = named or ids[:1] or [0]
        # Row numbers may match image IDs too, so prefer a column named like paths or IDs.
        if self._suffix:
            candidates = [at for at in candidates if at in (named or ids)] or candidates
        candidates = [at for at in candidates if plain(names[at]) == "path"] or candidates
        if len(candidates) > 1:
            remedy = "Call that one `path`" + ("." if has_header else ", in a header line.")
            listed = ", ".join(repr(names[at]) for at in candidates)
            raise UsageError(f"The path column of {self.file} may be {listed}. {remedy}")
        return candidates[0]


def is_path_name(name: str) -> bool:
    return _PATHS.fullmatch(plain(name)) is not None


def _is_header(row: Row) -> bool:
    return any(is_path_name(cell) or _IDS.fullmatch(cell) for cell in row)


def _column(rows: list[Row], at: int) -> list[str]:
    return [row[at] for row in rows if at < len(row) and row[at]]
