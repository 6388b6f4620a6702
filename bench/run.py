"""`mocofast bench`: run the suites under pytest-benchmark, and pair ours with each baseline."""

import json
import os
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import Any

import pytest

from mocofast.bench.stamp import stamp
from mocofast.data.index import resolve_source
from mocofast.engine.ranks import local_device
from mocofast.errors import UsageError
from mocofast.kernels.dispatch import INTERPRETED

Row = dict[str, Any]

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
    "--disable-warnings",
)


def run_benchmarks(suites: list[str], quick: bool, select: str, images: str) -> dict[str, Any]:
    """`complete` is false if any benchmark failed. The others' rows are still there."""
    if INTERPRETED:
        raise UsageError("Unset TRITON_INTERPRET: the interpreter's speed means nothing.")
    folder = Path(__file__).resolve().parent
    with tempfile.TemporaryDirectory() as scratch:
        results = Path(scratch, "results.json")
        arguments = [
            *(str(folder / f"bench_{suite}.py") for suite in suites),
            *_PYTEST_OPTIONS,
            f"--rootdir={folder}",
            f"--confcutdir={folder}",
            f"--benchmark-json={results}",
            f"--benchmark-storage={scratch}",
            f"--images={resolve_source(images) if images else ''}",
            *(["-k", select] if select else []),
            *(["--quick"] if quick else []),
        ]
        status = pytest.main(arguments)
        text = results.read_text(encoding="utf-8") if results.exists() else ""
    if not text and status != pytest.ExitCode.TESTS_FAILED:
        raise UsageError(f"No benchmark that can run here matches --select {select!r}.")
    device = local_device()
    return {
        **stamp(device),
        "kernels": "triton" if device.type == "cuda" else "torch definitions",
        "images": Path(images).name or "generated JPEGs of 500 x 375",
        "complete": status == pytest.ExitCode.OK,
        "rows": pair_with_baselines(json.loads(text)["benchmarks"] if text else []),
    }


def pair_with_baselines(benchmarks: list[dict[str, Any]]) -> list[Row]:
    cases: dict[tuple[str, str], list[Row]] = defaultdict(list)
    for benchmark in benchmarks:
        facts, stats = benchmark["extra_info"], benchmark["stats"]
        times = {"ms": stats["median"], "iqr_ms": stats["iqr"]}
        per_call = {key: 1000 * seconds / facts["calls"] for key, seconds in times.items()}
        cases[facts["component"], facts["name"]].append(facts | per_call)
    rows = []
    for entries in cases.values():
        mine = [entry for entry in entries if entry["contender"].startswith("ours")]
        others = [entry for entry in entries if entry not in mine]
        rows += [_row(ours, other) for ours in mine for other in others or [{}]]
    return rows


def _row(ours: Row, baseline: Row) -> Row:
    measures: list[str] = [key for key in ("ms", "iqr_ms", "peak_mb", "extra_mb") if key in ours]
    row: Row = {
        "component": ours["component"],
        "name": ours["name"] + ours["contender"].removeprefix("ours"),
        "baseline": baseline.get("contender"),
        "speedup": baseline["ms"] / ours["ms"] if baseline else None,
        **{key: ours[key] for key in measures},
        **{f"baseline_{key}": baseline.get(key) for key in measures},
    }
    if ours["images"]:
        row["images_per_s"] = 1000 * ours["images"] / ours["ms"]
    if "roofline_ms" in ours:
        row["roofline_share"] = ours["roofline_ms"] / ours["ms"]
    return row
