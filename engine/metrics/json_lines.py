"""Reading and writing JSON Lines files, whose last line a crash may have cut short."""

import json
import logging
import os
from collections.abc import Iterable, Iterator
from itertools import takewhile
from pathlib import Path
from typing import Any

from mocofast.base.files import atomic_write, naming_a_full_disk

log = logging.getLogger(__name__)

Row = dict[str, Any]


def read_rows(path: Path, required: str | None = None) -> list[Row]:
    return list(iter_rows(path, required))


def iter_rows(path: Path, required: str | None = None) -> Iterator[Row]:
    """Yield the rows of a JSON Lines file, if it exists, ignoring an unfinished last line.

    A line that is damaged, or lacks the `required` key, is skipped with a warning.
    """
    if not path.exists():
        return
    with path.open("rb") as file:
        whole_lines = takewhile(lambda line: line.endswith(b"\n"), file)
        for number, line in enumerate(whole_lines, start=1):
            row = _parse(line)
            if isinstance(row, dict) and (required is None or required in row):
                yield row
            elif line.strip():
                log.warning(f"Line {number} of {path} is damaged, and is left out.")


def _parse(line: bytes) -> object:
    try:
        return json.loads(line)
    except (ValueError, RecursionError):
        return None


def write_rows(path: Path, rows: Iterable[Row]) -> None:
    with atomic_write(path) as file:
        file.writelines(map(_as_line, rows))


def append_row(path: Path, row: Row) -> None:
    with naming_a_full_disk(path), path.open("ab") as file:
        file.write(_as_line(row))
        file.flush()
        os.fsync(file.fileno())


def _as_line(row: Row) -> bytes:
    return json.dumps(row).encode() + b"\n"
