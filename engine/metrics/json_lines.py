"""Files of one JSON object a line, which a crash may cut short at any moment."""

import json
import logging
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from mocofast.files import atomic_write

log = logging.getLogger(__name__)

Row = dict[str, Any]


def read_rows(path: Path, required: str | None = None) -> list[Row]:
    """Only the whole lines. One that is damaged, or lacks the `required` key, gets a warning."""
    *whole_lines, _unfinished = (path.read_bytes() if path.exists() else b"").split(b"\n")
    rows = []
    for number, line in enumerate(whole_lines, start=1):
        row = _parse(line)
        if isinstance(row, dict) and required in (None, *row):
            rows.append(row)
        elif line.strip():
            log.warning(f"Line {number} of {path} is damaged, and is left out.")
    return rows


def _parse(line: bytes) -> object:
    try:
        return json.loads(line)
    except (ValueError, RecursionError):
        return None


def write_rows(path: Path, rows: Iterable[Row]) -> None:
    with atomic_write(path) as file:
        file.writelines(map(_as_line, rows))


def append_row(path: Path, row: Row) -> None:
    with path.open("ab") as file:
        file.write(_as_line(row))
        file.flush()
        os.fsync(file.fileno())


def _as_line(row: Row) -> bytes:
    return json.dumps(row).encode() + b"\n"
