"""Files of one JSON object a line, which a crash may cut short at any moment."""

import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from mocofast.files import atomic_write

Row = dict[str, Any]


def read_rows(path: Path) -> list[Row]:
    """Only the whole lines."""
    text = path.read_text(encoding="utf-8") if path.exists() else ""
    *whole_lines, _unfinished = text.split("\n")
    return [json.loads(line) for line in whole_lines if line.strip()]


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
