"""`bench compare`: our times in two result folders, and which moved beyond their spread."""

import json
from pathlib import Path
from typing import Any

from mocofast.errors import UsageError

_RESULT_FILES = ("bench.json", "gpu-check.json")
Times = dict[tuple[str, str], tuple[float, float]]  # A case's median and interquartile range.


def compare(first: Path, second: Path) -> dict[str, Any]:
    (a_stamp, a), (b_stamp, b) = _read(first), _read(second)
    rows = []
    for case in a | b:
        (a_ms, a_iqr), (b_ms, b_iqr) = (times.get(case, (None, None)) for times in (a, b))
        row = {"component": case[0], "name": case[1], "a_ms": a_ms, "a_iqr_ms": a_iqr}
        row |= {"b_ms": b_ms, "b_iqr_ms": b_iqr, "speedup": None}
        if case in a and case in b:
            row |= _judge(*a[case], *b[case])
        else:
            row["moved"] = "only in A" if case in a else "only in B"
        rows.append(row)
    return {"a": a_stamp, "b": b_stamp, "rows": rows}


def regressions(rows: list[dict[str, Any]], fail_below: float) -> list[dict[str, Any]]:
    """The cases that have moved, to under that share of their speed."""
    if not 0 < fail_below <= 1:
        raise UsageError("--fail_below is a share of A's speed: above 0, and at most 1.")
    if not any(row["a_ms"] is not None and row["b_ms"] is not None for row in rows):
        raise UsageError("The two results share no case, so --fail_below has nothing to judge.")
    slower = (row for row in rows if row["moved"] == "slower" and row["speedup"])
    return [row for row in slower if row["speedup"] < fail_below]


def _judge(a_ms: float, a_iqr: float, b_ms: float, b_iqr: float) -> dict[str, Any]:
    moved = None
    if abs(b_ms - a_ms) > a_iqr + b_iqr:
        moved = "faster" if b_ms < a_ms else "slower"
    return {"speedup": a_ms / b_ms if min(a_ms, b_ms) > 0 else None, "moved": moved}


def _read(folder: Path) -> tuple[dict[str, Any], Times]:
    file = next((f for f in (folder, *map(folder.joinpath, _RESULT_FILES)) if f.is_file()), None)
    if file is None:
        raise UsageError(
            f"{folder} has no {' or '.join(_RESULT_FILES)}. `mocofast bench --out` writes one."
        )
    try:
        results = json.loads(file.read_bytes())
        times = {
            (str(row["component"]), str(row["name"])): (float(row["ms"]), float(row["iqr_ms"]))
            for row in results["rows"]
        }
        return {key: results[key] for key in ("device", "commit", "date")}, times
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise UsageError(f"{file} is not a benchmark's result: {error!r}") from error
