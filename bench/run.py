"""`mocofast bench`: run the suites under pytest-benchmark, and pair ours with each baseline."""

import os
import tempfile
from collections import defaultdict
from operator import itemgetter
from pathlib import Path
from typing import Any

import pytest

from mocofast.bench.stamp import stamp
from mocofast.data.config import DataConfig
from mocofast.data.readers.contents import locate
from mocofast.engine.distributed.ranks import local_device
from mocofast.engine.metrics.json_lines import read_rows
from mocofast.errors import UsageError
from mocofast.kernels.dispatch import INTERPRETED
from mocofast.urls import public_form

Row = dict[str, Any]

_FACTS = ("kernels", "choices", "loader", "images_a_request", "share_fetched", "share_cached")

# The user's own pytest settings stay out, and nothing is written beside an installed package.
_PYTEST_OPTIONS = (
    f"--config-file={os.devnull}",
    "-pno:cacheprovider",
    "--import-mode=importlib",
    "--override-ini=python_functions=bench_*",
    "--benchmark-timer=mocofast.bench.timing.clock",
    "--benchmark-quiet",
    "--quiet",
    "--tb=short",
    "-rsf",  # The reasons for skips, and the failures.
    "--disable-warnings",
)


def pytest_arguments(
    suites: list[str], measurements: Path, quick: bool, select: str, images: str | Path | None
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
    ]


def run_benchmarks(suites: list[str], quick: bool, select: str, images: str) -> dict[str, Any]:
    """`complete` is false if any benchmark failed. The others' rows are still there."""
    if INTERPRETED:
        raise UsageError("Unset TRITON_INTERPRET: the interpreter's speed means nothing.")
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch, "measurements.jsonl")
        if images:
            locate(images, DataConfig())  # A mistake is named before pytest starts.
        status = pytest.main(pytest_arguments(suites, file, quick, select, images))
        measurements = read_rows(file)
    if not measurements and status != pytest.ExitCode.TESTS_FAILED:
        raise UsageError(f"No benchmark that can run here matches --select {select!r}.")
    return {
        **stamp(local_device()),
        "kernels": measurements[0]["kernels"] if measurements else None,
        "images": Path(public_form(images)).name or "generated JPEGs of 500 x 375",
        "complete": status == pytest.ExitCode.OK,
        "rows": pair_with_baselines(measurements),
    }


def pair_with_baselines(measurements: list[Row]) -> list[Row]:
    """One row for each of ours and each of its baselines, the fastest baseline first."""
    cases: dict[tuple[str, str], list[Row]] = defaultdict(list)
    for measurement in measurements:
        cases[measurement["component"], measurement["name"]].append(measurement)
    rows = []
    for entries in cases.values():
        mine = [entry for entry in entries if entry["contender"].startswith("ours")]
        others = sorted((entry for entry in entries if entry not in mine), key=itemgetter("ms"))
        rows += [_row(ours, other) for ours in mine for other in others or [{}]]
    return rows


def _row(ours: Row, baseline: Row) -> Row:
    measures: list[str] = [key for key in ("ms", "iqr_ms", "peak_mb", "extra_mb") if key in ours]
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
