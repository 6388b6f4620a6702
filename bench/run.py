"""The `mocofast bench` command, which runs the benchmark suites under pytest-benchmark.

It then pairs each measurement of mocofast's code with each baseline of the same case.
"""

import csv
import io
import os
import tempfile
from collections import defaultdict
from collections.abc import Sequence
from operator import itemgetter
from pathlib import Path
from typing import Any

import pytest

from mocofast.base.errors import UsageError
from mocofast.base.marks import blank_mark
from mocofast.base.urls import public_form
from mocofast.bench.stamp import stamp
from mocofast.bench.timing import median_and_iqr
from mocofast.data.config import DataConfig
from mocofast.data.readers.contents import locate
from mocofast.engine.distributed.ranks import local_device
from mocofast.engine.metrics.json_lines import read_rows
from mocofast.kernels.dispatch import INTERPRETED

Row = dict[str, Any]

_MEASURES = ("ms", "iqr_ms", "forward_ms", "backward_ms", "gb_per_s", "peak_mb", "extra_mb")
_FACTS = (
    *("contender", "sweep", "variant", "kernels", "choices", "loader", "flush_ms"),
    *("images_a_request", "requests_a_connection", "share_fetched", "share_cached"),
)

# These options ignore the user's own pytest settings, and keep pytest from writing files beside an
# installed package.
_PYTEST_OPTIONS = (
    f"--config-file={os.devnull}",
    "-pno:cacheprovider",
    "--import-mode=importlib",
    "--override-ini=python_functions=bench_*",
    "--override-ini=markers=sizes",
    "--benchmark-timer=mocofast.bench.timing.clock",
    "--benchmark-quiet",
    "--quiet",
    "--tb=short",
    "-rsf",  # Report the failures and the reasons for skips.
    "--disable-warnings",
)


def pytest_arguments(
    suites: list[str],
    measurements: Path,
    quick: bool,
    select: str,
    images: str | Path | None,
    sweeps: Sequence[str] = (),
) -> list[str]:
    folder = Path(__file__).resolve().with_name("suites")
    files = [*suites, "storage"] if "data" in suites else suites
    return [
        *(str(folder / f"bench_{name}.py") for name in files),
        *_PYTEST_OPTIONS,
        f"--rootdir={folder}",
        f"--confcutdir={folder}",
        f"--benchmark-storage={measurements.parent}",
        f"--measurements={measurements}",
        f"--images={images or ''}",
        *(["-k", select] if select else []),
        *(["--quick"] if quick else []),
        *(f"--sweep={sweep}" for sweep in sweeps),
    ]


def run_benchmarks(
    suites: list[str], quick: bool, select: str, images: str, sweeps: Sequence[str]
) -> dict[str, Any]:
    """Run the benchmark suites, and return a report with the result rows and the machine's details.

    If any benchmark failed, the report's `complete` is false, but it still has the other rows.
    """
    if INTERPRETED:
        raise UsageError("Unset TRITON_INTERPRET: the interpreter's speed means nothing.")
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch, "measurements.jsonl")
        if images:
            locate(images, DataConfig())  # Report a wrong path before pytest starts.
        status = pytest.main(pytest_arguments(suites, file, quick, select, images, sweeps))
        measurements = read_rows(file)
    if not measurements and status != pytest.ExitCode.TESTS_FAILED:
        asked = [f"matches --select {select!r}"] * bool(select)
        asked += [f"takes --sweep {' and '.join(sweeps)}"] * bool(sweeps)
        raise UsageError(
            f"No benchmark of {', '.join(suites)} {' and '.join([*asked, 'can run here'])}."
        )
    return {
        **stamp(local_device()),
        "kernels": measurements[0]["kernels"] if measurements else None,
        "images": Path(public_form(images)).name or "generated JPEGs of 500 x 375",
        "complete": status == pytest.ExitCode.OK,
        "rows": pair_with_baselines(measurements),
    }


def pair_with_baselines(measurements: list[Row]) -> list[Row]:
    """Return a result row for each pair of our measurement and a baseline of the same case.

    The fastest baseline comes first. A measurement of ours with no baseline gets one row alone.
    """
    cases: dict[tuple[str, str], dict[str, list[Row]]] = defaultdict(lambda: defaultdict(list))
    for each in measurements:
        cases[each["component"], each["name"]][each["contender"]].append(each)
    rows = []
    for by_contender in cases.values():
        entries = list(map(_pooled, by_contender.values()))
        mine = [entry for entry in entries if entry["contender"].startswith("ours")]
        others = sorted((entry for entry in entries if entry not in mine), key=itemgetter("ms"))
        rows += [_row(ours, other) for ours in mine for other in others or [{}]]
    return rows


def _pooled(visits: list[Row]) -> Row:
    """Merge repeated measurements of the same case and contender into one.

    Return the one with the median time, with its interquartile range taken over all their rounds.
    """
    middle = sorted(visits, key=itemgetter("ms"))[len(visits) // 2]
    if len(visits) == 1:
        return middle
    _, iqr_ms = median_and_iqr([seconds for visit in visits for seconds in visit["seconds"]])
    return middle | {"iqr_ms": iqr_ms}


def _row(ours: Row, baseline: Row) -> Row:
    measures = [key for key in _MEASURES if key in ours]
    row: Row = {
        "component": ours["component"],
        "name": ours["name"] + ours["contender"].removeprefix("ours"),
        "baseline": baseline.get("contender"),
        "speedup": baseline["ms"] / ours["ms"] if baseline and ours["ms"] > 0 else None,
        **{key: ours[key] for key in measures},
        **{f"baseline_{key}": baseline.get(key) for key in measures},
    }
    row |= {key: ours[key] for key in _FACTS if key in ours}
    if ours["images"]:
        row["images_per_s"] = 1000 * ours["images"] / ours["ms"]
    if "roofline_ms" in ours:
        row["roofline_share"] = ours["roofline_ms"] / ours["ms"]
    return row


def as_csv(rows: list[Row]) -> bytes:
    """Return the result rows as CSV, with one column for each swept size.

    A final `mark` column, filled only in the last row, holds the placeholder for the checksum that
    identifies the file as mocofast's output.
    """
    flat = [row.get("sweep", {}) | {k: v for k, v in row.items() if k != "sweep"} for row in rows]
    flat = [*flat[:-1], (flat or [{}])[-1] | {"mark": blank_mark("timings")}]
    text = io.StringIO()
    writer = csv.DictWriter(text, list(dict.fromkeys(key for row in flat for key in row)))
    writer.writeheader()
    writer.writerows(flat)
    return text.getvalue().encode()
