"""The commands `bench`, which times components, and `bench compare`, which compares results."""

import json
import os
from collections.abc import Iterator
from decimal import Decimal
from functools import partial
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Any

from jsonargparse import Namespace

from mocofast.arguments import Parser
from mocofast.base.marks import Kind
from mocofast.base.outputs import Output
from mocofast.bench.sweep import KEYS, parse_sweep
from mocofast.commands.command import Command, Result, add_overwrite, figure, guarded_output, table
from mocofast.data.config import DataConfig

SUITES = ("kernels", "fold", "data", "host", "shuffle", "step", "teacher", "cpu")


def _declare_bench(parser: Parser) -> None:
    parser.add_argument(
        "suite",
        nargs="?",
        choices=SUITES,
        help="the suite of benchmarks to run; by default, all of them",
    )
    parser.add_argument(
        "--quick", action="store_true", help="use small shapes, and skip torch.compile"
    )
    parser.add_argument(
        "--select",
        type=str,
        default="",
        help="run only the cases that match this pytest -k expression",
    )
    parser.add_argument(
        "--sweep",
        action="append",
        default=[],
        metavar="KEY=A,B",
        help="run the cases at each of these values of a size, given as KEY=A,B. KEY is one of "
        f"{', '.join(KEYS)}. The flag may be repeated",
    )
    parser.add_argument(
        "--data.path",
        type=str,
        default="",
        help="the images for the benchmarks that load data; by default, generated JPEGs",
    )
    parser.add_argument(
        "--out",
        type=str,
        default="",
        help="a folder in which to save the results as JSON, CSV and plots",
    )
    add_overwrite(parser)


def _bench(arguments: Namespace) -> Result:
    sweep = parse_sweep(arguments.sweep)
    axis = next((key for key, values in sweep.items() if key != "dtype" and values[1:]), None)
    os.environ.pop("TRITON_INTERPRET", None)
    from mocofast.bench.run import run_benchmarks

    files: dict[str, Kind] = {"bench.json": "timings", "bench.csv": "timings"}
    files |= dict.fromkeys(["bench.png", "curves.png"] if axis else ["bench.png"], "a picture")
    data = DataConfig(path=arguments.data.path)
    guard = partial(guarded_output, arguments.overwrite, data, flag="The benchmark's")
    outputs = {
        name: guard(Path(arguments.out, name), kind)
        for name, kind in files.items()
        if arguments.out
    }
    suites = [arguments.suite] if arguments.suite else list(SUITES)
    found = run_benchmarks(suites, arguments.quick, arguments.select, data.path, arguments.sweep)
    title = f"{found['device']}; kernels: {found['kernels']}"
    if outputs and os.environ.get("RANK", "0") == "0":
        _write(outputs, found, title, axis)
    lines = [f"{title}.", "Times are medians, with (IQR). MB is the extra memory of a call."]
    if found["device"].startswith("CPU"):
        lines.append("No Triton kernel runs on a CPU. Plain PyTorch takes its place in `ours`.")
    lines += _bench_lines(found["rows"])
    if outputs:
        lines.append(f"\nWrote {', '.join(outputs)} in {arguments.out}.")
    return Result(found, "\n".join(lines), 0 if found["complete"] else 1)


def _write(outputs: dict[str, Output], found: dict[str, Any], title: str, axis: str | None) -> None:
    from mocofast.bench.chart import write_bars
    from mocofast.bench.curves import write_curves
    from mocofast.bench.run import as_csv

    rows = found["rows"]
    with outputs["bench.json"].write("json") as file:
        file.write(json.dumps(found, indent=1).encode())
    with outputs["bench.csv"].write("placed") as file:
        file.write(as_csv(rows))
    bars = [
        (f"{row['component']}: {row['name']}, against {row['baseline']}", speedup, speedup < 1)
        for row in rows
        if (speedup := row["speedup"])
    ]
    if bars:
        write_bars(outputs["bench.png"], bars, title, "speed-up", line=1)
    if rows and axis:
        write_curves(outputs["curves.png"], rows, axis, title)


def _median_and_iqr(row: dict[str, Any], prefix: str) -> str:
    """Format a row's time in milliseconds as `median (interquartile range)`, or `-` if it has none.

    The median has at least four significant digits, and the range has as many decimal places.
    """
    median, iqr = row[f"{prefix}ms"], row[f"{prefix}iqr_ms"]
    if median is None:
        return "-"
    decimals = max(0, 3 - Decimal(median).adjusted())
    return f"{median:,.{decimals}f} ({iqr:,.{decimals}f})"


def _bench_lines(rows: list[dict[str, Any]]) -> Iterator[str]:
    """Yield the report's lines: for each case a heading, our time and each baseline's time."""
    width = max(len(name) for name in ("ours", *(row["baseline"] or "" for row in rows)))
    for (component, name), case in groupby(rows, itemgetter("component", "name")):
        pairs = list(case)
        ours = pairs[0]
        facts = {"images_per_s": "{:,.1f} images/s", "roofline_share": "{:.0%} of roofline"}
        facts |= {"images_a_request": "{:.0f} a request", "share_fetched": "{:.2f}x the bytes"}
        facts |= {"requests_a_connection": "{:.0f} requests a connection"}
        remarks = [text.format(ours[key]) for key, text in facts.items() if key in ours]
        yield f"\n{component}: {name}"
        yield _contender_line("ours".ljust(width), ours, "", ", ".join(remarks))
        for pair in pairs:
            if pair["baseline"]:
                speedup = figure(pair["speedup"], "ours is {:.2f}x as fast")
                yield _contender_line(pair["baseline"].ljust(width), pair, "baseline_", speedup)


def _contender_line(name: str, row: dict[str, Any], prefix: str, remark: str) -> str:
    extra = row.get(f"{prefix}extra_mb")
    memory = "" if extra is None else f"{extra:>7,.0f} MB"
    if row.get(f"{prefix}forward_ms") is not None:
        passes = (f"{each} {row[f'{prefix}{each}_ms']:,.3f}" for each in ("forward", "backward"))
        remark = "; ".join(filter(None, [", ".join(passes), remark]))
    return f"  {name}{_median_and_iqr(row, prefix):>20} ms{memory}  {remark}".rstrip()


def _declare_compare(parser: Parser) -> None:
    parser.add_argument(
        "a",
        type=str,
        help="the reference results, A: a folder that `bench --out` or the GPU check wrote",
    )
    parser.add_argument("b", type=str, help="the results to compare with A: another such folder")
    parser.add_argument(
        "--fail_below",
        type=float | None,
        help="exit with status 1 if a case's speed in B is below this fraction of its speed in A, "
        "and the difference exceeds the noise",
    )


def _compare(arguments: Namespace) -> Result:
    from mocofast.bench.compare import compare, regressions

    found = compare(Path(arguments.a), Path(arguments.b))
    stamps = [
        f"{side.upper()}: " + ", ".join(str(fact) for fact in found[side].values() if fact)
        for side in "ab"
    ]
    rows = []
    for component, cases in groupby(found["rows"], itemgetter("component")):
        rows.append((component, "", "", "", ""))
        for row in cases:
            times = _median_and_iqr(row, "a_"), _median_and_iqr(row, "b_")
            speedup = figure(row["speedup"], "{:.2f}x")
            rows.append((f"  {row['name']}", *times, speedup, row["moved"]))
    title = "Our medians, with (IQR). A case has moved if they differ by more than both IQRs."
    listing = table([("case", "A, ms", "B, ms", "B's speed", "moved"), *rows])
    if arguments.fail_below is None:
        return Result(found, "\n".join([*stamps, title, listing]))
    failed = [
        f"{r['component']}: {r['name']}" for r in regressions(found["rows"], arguments.fail_below)
    ]
    verdict = f"Under {arguments.fail_below:g} of A's speed: {'; '.join(failed) or 'none'}."
    text = "\n".join([*stamps, title, listing, verdict])
    return Result(found | {"failed": failed}, text, int(bool(failed)))


COMMANDS = [
    Command("bench", "time each component beside its baselines", _declare_bench, _bench),
    Command(
        "bench compare", "compare the timings in two folders of results", _declare_compare, _compare
    ),
]
