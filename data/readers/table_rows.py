"""From a list file's text to rows of cells."""

import csv
import re
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import TextIO

from mocofast.data.readers.kinds import IMAGE_SUFFIXES, is_image
from mocofast.errors import UsageError

Row = list[str]

LONGEST_LINE = 1 << 17
# Lines of `path label`, where both may have spaces; and lines that are a path, whatever is in it.
PATH_THEN_LABEL, _WHOLE_LINES = "path label", "path"
# Of two that fit alike, the first wins.
DELIMITERS = (PATH_THEN_LABEL, "\t", ",", ";", "|", " ", _WHOLE_LINES)
_SUFFIX = "|".join(map(re.escape, IMAGE_SUFFIXES))
_LABELLED_LINE = re.compile(rf"([^\t]*(?:{_SUFFIX})) +([^\t,;|].*)", re.IGNORECASE)


def read_lines(text: TextIO, file: Path) -> Iterator[str]:
    for line in iter(partial(text.readline, LONGEST_LINE), ""):
        if "\0" in line:
            raise UsageError(f"{file} is not UTF-8 text. Save it so, as a list or as CSV UTF-8.")
        if len(line) == LONGEST_LINE:
            raise UsageError(
                f"{file} has a line of over {LONGEST_LINE:,} characters. Give one image a line."
            )
        yield line


def split_rows(lines: Iterable[str], delimiter: str, file: Path) -> Iterator[Row]:
    """Without the blank ones."""
    if delimiter in (PATH_THEN_LABEL, _WHOLE_LINES):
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
    is_numbers = " " in rest and re.fullmatch(r"[-\d. ]+", rest)
    return [path, *rest.split()] if is_numbers else [path, rest]
