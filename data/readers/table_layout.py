"""A list's delimiter, header and columns, found by which of its first cells name images."""

import os
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from mocofast.data.column_names import (
    ambiguous,
    is_label_name,
    is_path_name,
    label_column,
    plain,
)
from mocofast.data.readers.kinds import is_image
from mocofast.data.readers.table_rows import DELIMITERS, PATH_THEN_LABEL, Row, split_rows
from mocofast.errors import UsageError

_MOST_TITLE_ROWS = 20


@dataclass(frozen=True)
class Layout:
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


class FirstLines:
    def __init__(self, file: Path, lines: list[str]) -> None:
        self.file, self._lines = file, lines
        self._exists = cache(self.exists)
        self._delimiter = max(DELIMITERS, key=self._fit)
        self._rows = self._split(self._delimiter)

    def exists(self, cell: str) -> bool:
        spellings = {cell, cell.replace("\\", "/")}
        return any(os.path.isfile(os.path.join(self.file.parent, each)) for each in spellings)

    def _is_path(self, cell: str) -> bool:
        return (is_image(cell) and not cell.startswith("# ")) or self._exists(cell)

    def _split(self, delimiter: str) -> list[Row]:
        rows: list[Row] = []
        with suppress(UsageError):  # The wrong delimiter, or the lines end inside a quoted cell.
            rows.extend(split_rows(self._lines, delimiter, self.file))
        return rows

    def _fit(self, delimiter: str) -> tuple[int, int, bool]:
        """Rows that name a file; failing that, rows that seem to; failing that, a header."""
        rows = self._split(delimiter)
        has_header = any(len(row) > 1 and any(map(is_path_name, row)) for row in rows[:1])
        return (
            sum(any(map(self._exists, row)) for row in rows),
            sum(any(map(is_image, row)) for row in rows),
            has_header and delimiter != " ",
        )

    @property
    def backslash_is_a_letter(self) -> bool:
        cells = (cell for row in self._rows for cell in row if "\\" in cell)
        return any(os.path.isfile(os.path.join(self.file.parent, cell)) for cell in cells)

    def layout(self) -> Layout:
        rows = self._rows
        first = next((at for at, row in enumerate(rows) if any(map(self._is_path, row))), None)
        if first is None or first > _MOST_TITLE_ROWS:
            # Nothing looks like an image. The check before the first step will say why.
            first = int(any(is_path_name(cell) for row in rows[:1] for cell in row))
        titles, body = rows[:first], rows[first:]
        width = max((at + 1 for row in body for at, cell in enumerate(row) if cell), default=1)
        header = self._header(titles, body, width)
        names = header or [f"column {number}" for number in range(1, width + 1)]
        path = self._path_column(body, names, has_header=header is not None)

        others = [
            name for at, name in enumerate(names) if at != path and _may_hold_labels(body, at, name)
        ]
        if header is None:
            remedy = "Add a header line that names one column `path` and one `label`."
        else:
            remedy = "Call only that one `label`, or delete the others."
        label = label_column(others, self.file, remedy)
        return Layout(self._delimiter, titles, header, path, names.index(label) if label else None)

    def _header(self, titles: list[Row], body: list[Row], width: int) -> Row | None:
        """The last row that has a familiar name, or else the last that fits the columns."""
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
        # A title has nothing above the later columns. pandas leaves only the first one unnamed.
        filled = [at for at in range(1, width) if _column(body, at)]
        return header if len(header) >= width and all(header[at] for at in filled) else None

    def _path_column(self, body: list[Row], names: Row, has_header: bool) -> int:
        """The column whose files exist, or else whose cells or whose name look like paths."""
        places = range(len(names))
        for test in (self._exists, is_image):
            counts = [sum(map(test, _column(body, at))) for at in places]
            if candidates := [at for at in places if 2 * counts[at] > max(counts)]:
                break
        else:
            candidates = [at for at in places if is_path_name(names[at])] or [0]
        candidates = [at for at in candidates if plain(names[at]) == "path"] or candidates
        if len(candidates) > 1:
            remedy = "Call that one `path`" + ("." if has_header else ", in a header line.")
            raise ambiguous("path", [names[at] for at in candidates], self.file, remedy)
        return candidates[0]

    def paths_have_suffixes(self, layout: Layout) -> bool:
        """If they do, a cell without one is more likely a footer or a folder than an image."""
        cells = _column(self._rows[layout.first_row :], layout.path)
        others = [cell for cell in cells if not is_image(cell)]
        return len(cells) - len(others) > sum(map(self._exists, others))


def _column(rows: list[Row], at: int) -> list[str]:
    return [row[at] for row in rows if at < len(row) and row[at]]


def _may_hold_labels(rows: list[Row], at: int, name: str) -> bool:
    cells = _column(rows, at)
    return not all(map(is_image, cells)) if cells else is_label_name(name)
