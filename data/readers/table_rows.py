"""Reading a list file's lines, and splitting them into rows of cells."""

import csv
import io
import re
from collections.abc import Iterable, Iterator
from functools import partial
from typing import IO

from mocofast.base.errors import UsageError
from mocofast.base.urls import is_url, public_form
from mocofast.data.readers.kinds import IMAGE_SUFFIXES, is_image

Row = list[str]

LONGEST_LINE = 1 << 17
# Two pseudo-delimiters. With the first, a line is `path label`, and both may contain spaces. With
# the second, the whole line is a path, whatever characters it has.
PATH_THEN_LABEL, _WHOLE_LINES = "path label", "path"
# If two delimiters fit equally well, the earlier one wins.
DELIMITERS = (PATH_THEN_LABEL, "\t", ",", ";", "|", " ", _WHOLE_LINES)
_SUFFIX = "|".join(map(re.escape, IMAGE_SUFFIXES))
_LABELLED_LINE = re.compile(rf"([^\t]*(?:{_SUFFIX})) +([^\t,;|].*)", re.IGNORECASE)


def read_lines(stream: IO[bytes], file: str) -> Iterator[str]:
    text = io.TextIOWrapper(stream, "utf-8-sig", "surrogateescape")
    for line in iter(partial(text.readline, LONGEST_LINE), ""):
        if "\0" in line:
            raise UsageError(f"{file} is not UTF-8 text. Save it so, as a list or as CSV UTF-8.")
        if len(line) == LONGEST_LINE:
            raise UsageError(
                f"{file} has a line of over {LONGEST_LINE:,} characters. Give one image a line."
            )
        yield line


def storable(name: str, file: str) -> str:
    """Return `name`, or raise if it is a URL with a password or query, which must not be stored."""
    if is_url(name) and public_form(name) != name:
        raise UsageError(
            f"{file} lists URLs with a password or a query, such as {name}, which an index would "
            "store. List their paths alone, and give the rest as --data.root."
        )
    return name


def split_rows(lines: Iterable[str], delimiter: str, file: str) -> Iterator[Row]:
    """Split the lines at `delimiter`, and yield each row of cells that is not blank."""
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
