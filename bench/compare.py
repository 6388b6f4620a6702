"""The `bench compare` command, which compares mocofast's timings in two sets of results.

It reports which benchmark cases became faster or slower by more than the measurement noise.
"""

import json
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from mocofast.base.errors import UsageError

_RESULT_FILES = ("bench.json", "gpu-check.json")


class Time(NamedTuple):
    """The timing of one benchmark case: its median and its interquartile range."""

    ms: float
    iqr_ms: float
    # The time of the cache flush between rounds, which shows the memory's speed. 0 if not measured.
    flush_ms: float


Times = dict[tuple[str, str], Time]  # By (component, case name).


def compare(first: Path, second: Path) -> dict[str, Any]:
    """Compare two benchmark results, and return a row for each case with its times and speed-up.

    The keys `a` and `b` give the device, commit and date of each result.
    """
    (a_stamp, a), (b_stamp, b) = _read(first), _read(second)
    rows = []
    for case in a | b:
        (a_ms, a_iqr), (b_ms, b_iqr) = (times.get(case, (None, None))[:2] for times in (a, b))
        row = {"component": case[0], "name": case[1], "a_ms": a_ms, "a_iqr_ms": a_iqr}
        row |= {"b_ms": b_ms, "b_iqr_ms": b_iqr, "speedup": None}
        if case in a and case in b:
            row |= _judge(a[case], b[case])
        else:
            row["moved"] = "only in A" if case in a else "only in B"
        rows.append(row)
    return {"a": a_stamp, "b": b_stamp, "rows": rows}


def regressions(rows: list[dict[str, Any]], fail_below: float) -> list[dict[str, Any]]:
    """Return the comparison's rows in which B is slower than A beyond the noise and the threshold.

    A row counts if B's speed, corrected for the machine's drift, is below `fail_below` times A's.
    """
    if not 0 < fail_below <= 1:
        raise UsageError("--fail_below is a share of A's speed: above 0, and at most 1.")
    if not any(row["a_ms"] is not None and row["b_ms"] is not None for row in rows):
        raise UsageError("The two results share no case, so --fail_below has nothing to judge.")
    slower = (row for row in rows if row["moved"] == "slower" and row["own_speedup"])
    return [row for row in slower if row["own_speedup"] < fail_below]


def _judge(a: Time, b: Time) -> dict[str, Any]:
    """Return the speed-up of `b` over `a`, and whether the change is larger than the noise.

    On a shared machine, memory can be far slower in one run than in another. `own_speedup` and
    `moved` ("faster", "slower" or None) leave out as much of the change as that drift explains.
    """
    drift = b.flush_ms / a.flush_ms if a.flush_ms and b.flush_ms else 1
    # Of the times that A's code could take given the drift, this is the nearest to B's.
    expected = median([a.ms, a.ms * drift, b.ms])
    moved = None
    if abs(b.ms - expected) > a.iqr_ms + b.iqr_ms:
        moved = "faster" if b.ms < expected else "slower"
    speedups = {"speedup": a.ms, "own_speedup": expected}
    is_known = min(a.ms, b.ms) > 0
    return {key: ms / b.ms if is_known else None for key, ms in speedups.items()} | {"moved": moved}


def _read(folder: Path) -> tuple[dict[str, Any], Times]:
    """Return the device, commit and date of a benchmark result, and the timing of each case."""
    file = next((f for f in (folder, *map(folder.joinpath, _RESULT_FILES)) if f.is_file()), None)
    if file is None:
        raise UsageError(
            f"{folder} has no {' or '.join(_RESULT_FILES)}. `mocofast bench --out` writes one."
        )
    try:
        results = json.loads(file.read_bytes())
        times = {
            (str(row["component"]), str(row["name"])): Time(
                float(row["ms"]), float(row["iqr_ms"]), float(row.get("flush_ms", 0))
            )
            for row in results["rows"]
        }
        return {key: results[key] for key in ("device", "commit", "date")}, times
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise UsageError(f"{file} is not a benchmark's result: {error!r}") from error
