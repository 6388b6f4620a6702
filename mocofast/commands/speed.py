"""bench, bench compare, bench audit and profile."""

import json
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from decimal import Decimal
from functools import partial
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Any

from jsonargparse import Namespace

from mocofast.arguments import Parser
from mocofast.commands.command import Command, Result, add_overwrite, figure, table
from mocofast.data.config import DataConfig
from mocofast.errors import UsageError
from mocofast.marks import Kind
from mocofast.outputs import Output
from mocofast.terminal import duration

SUITES = ("kernels", "fold", "data", "host", "shuffle", "step")


def _output(
    overwrite: bool,
    data: DataConfig,
    out: str | Path,
    kind: Kind,
    flag: str,
    inputs: Iterable[str] = (),
) -> Output:
    from mocofast.data.index.cache import open_index

    output = Output(out, kind, overwrite, inputs, flag)
    if data.path and output.path.exists():
        output.protect(open_index(data.path, data).files())
    return output


def _declare_bench(parser: Parser) -> None:
    parser.add_argument("suite", nargs="?", choices=SUITES, help="by default, all of them")
    parser.add_argument("--quick", action="store_true", help="small shapes, and no torch.compile")
    parser.add_argument("--select", type=str, default="", help="a pytest -k expression")
    parser.add_argument("--data.path", type=str, default="", help="by default, generated JPEGs")
    parser.add_argument("--out", type=str, default="", help="a folder for bench.json and bench.png")
    add_overwrite(parser)


def _bench(arguments: Namespace) -> Result:
    os.environ.pop("TRITON_INTERPRET", None)
    from mocofast.bench.chart import write_bars
    from mocofast.bench.run import run_benchmarks

    suites = [arguments.suite] if arguments.suite else list(SUITES)
    if arguments.out:
        data = DataConfig(path=arguments.data.path)
        guard = partial(_output, arguments.overwrite, data, flag="The benchmark's")
        timings = guard(Path(arguments.out, "bench.json"), "timings")
        chart = guard(Path(arguments.out, "bench.png"), "a picture")
    found = run_benchmarks(suites, arguments.quick, arguments.select, arguments.data.path)
    rows, title = found["rows"], f"{found['device']}; kernels: {found['kernels']}"
    if arguments.out and os.environ.get("RANK", "0") == "0":
        with timings.write("json") as file:
            file.write(json.dumps(found, indent=1).encode())
        bars = [
            (f"{row['component']}: {row['name']}, against {row['baseline']}", speedup, speedup < 1)
            for row in rows
            if (speedup := row["speedup"])
        ]
        if bars:
            write_bars(chart, bars, title, "speed-up", line=1)
    lines = [f"{title}.", "Medians, with (IQR).", *_bench_lines(rows)]
    return Result(found, "\n".join(lines), 0 if found["complete"] else 1)


def _median_and_iqr(row: dict[str, Any], prefix: str) -> str:
    """Four digits of the median, and the spread to the same decimal place."""
    median, iqr = row[f"{prefix}ms"], row[f"{prefix}iqr_ms"]
    if median is None:
        return "-"
    decimals = max(0, 3 - Decimal(median).adjusted())
    return f"{median:,.{decimals}f} ({iqr:,.{decimals}f})"


def _bench_lines(rows: list[dict[str, Any]]) -> Iterator[str]:
    """A heading for each case, and under it a line for ours and one for each baseline."""
    width = max(len(name) for name in ("ours", *(row["baseline"] or "" for row in rows)))
    for (component, name), case in groupby(rows, itemgetter("component", "name")):
        pairs = list(case)
        ours = pairs[0]
        facts = {"images_per_s": "{:,.1f} images/s", "roofline_share": "{:.0%} of roofline"}
        facts |= {"images_a_request": "{:.0f} a request", "share_fetched": "{:.2f}x the bytes"}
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
    return f"  {name}{_median_and_iqr(row, prefix):>20} ms{memory}  {remark}".rstrip()


def _declare_compare(parser: Parser) -> None:
    parser.add_argument("a", type=str, help="a folder that `bench --out` or the GPU check wrote")
    parser.add_argument("b", type=str, help="another one")


def _compare(arguments: Namespace) -> Result:
    from mocofast.bench.compare import compare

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
    return Result(found, "\n".join([*stamps, title, listing]))


def _declare_audit(parser: Parser) -> None:
    parser.add_argument("--world-size", "--world_size", type=int, default=1, help="ranks to assume")
    parser.add_argument(
        "--sm", nargs="*", type=int, default=[90], help="compute capabilities to compile for"
    )
    parser.add_pretrain_options()


def _audit(arguments: Namespace) -> Result:
    if unknown := set(arguments.sm) - {80, 86, 89, 90, 100, 120}:
        raise UsageError(f"--sm {min(unknown)} is unknown. Use 80, 86, 89, 90, 100 or 120.")
    os.environ.pop("TRITON_INTERPRET", None)
    from mocofast.bench.audit.step_audit import audit

    found = audit(arguments.config, arguments.world_size, arguments.sm)
    totals = zip(*(_audit_totals(each) for each in found["sizes"]), strict=True)
    operations = [
        (op["name"], op["launches"], f"{op['gb']:.2f}", f"{op['gflop']:,.0f}")
        for op in found["operations"][:12]
    ]
    parts = [
        table((row[0][0], *(value for _, value in row)) for row in totals),
        table([("operation", "launches", "GB", "GFLOP"), *operations]),
    ]
    if collectives := [(each["name"], f"{each['mb']:.2f}") for each in found["collectives"]]:
        parts.append(table([("collective", "MB"), *collectives]))
    if found["kernels"]:
        parts.append(_kernel_table(found["kernels"]))
    if found["low_occupancy_kernels"]:
        heading = "These move over 1% of the bytes each, with fewer than two blocks an SM:"
        parts.append("\n".join([heading, *found["low_occupancy_kernels"]]))
    if found["unchecked_variants"]:
        parts.append("\n".join(["The start-up check does not run:", *found["unchecked_variants"]]))
    title = (
        "Counted for one rank's step, with the choices that we expect the tuner to make on an "
        "H100.\nNothing is timed."
    )
    if found["sizes"][1:]:
        title += f" The tables after the first are of {found['image_size']} px."
    if found["choices"]["backbone"] == "compiled":
        title += " The backbone is counted as it is before torch.compile fuses it."
    return Result(found, "\n\n".join([title, *parts]))


def _audit_totals(found: dict[str, Any]) -> list[tuple[str, object]]:
    folded = [stage for stage in "1234" if found["choices"][f"fold_stage_{stage}"]]
    return [
        ("image size, px", found["image_size"]),
        ("ranks x images", f"{found['world_size']} x {found['images_per_rank']}"),
        ("host waits", found["host_syncs"]),
        ("launches", found["launches"]),
        ("memory moved, GB", f"{found['memory_gb']:.1f}"),
        ("matrix TFLOP", f"{found['tflop']:.2f}"),
        ("peak of live memory, GB", f"{found['peak_memory_gb']:.1f}"),
        ("folded stages", ", ".join(folded) or "none"),
        ("shuffle received, MB", f"{found['shuffle_mb_per_rank']:.2f}"),
        ("images/s to load, at most", f"{found['loader_images_per_s']:,.0f}"),
        ("spilling kernels", ", ".join(found["spilling_kernels"]) or "none"),
        ("low-occupancy kernels", len(found["low_occupancy_kernels"])),
        ("unchecked variants", len(found["unchecked_variants"])),
    ]


def _kernel_table(compiled: list[dict[str, Any]]) -> str:
    """Each figure is that of the kernel's worst variant."""
    variants = defaultdict(list)
    for entry in compiled:
        variants[entry["kernel"], entry["arch"]].append(entry)
    rows = [
        (
            *name_and_arch,
            len(entries),
            max(entry["registers"] for entry in entries),
            max(entry["spill_bytes"] for entry in entries),
            min(entry["blocks_per_sm"] for entry in entries),
            f"{max(entry['instructions_per_output'] for entry in entries):,.1f}",
            min(max(entry["load_bits"]) for entry in entries),
            "yes" if any(entry["pipelined"] for entry in entries) else "",
            " ".join(sorted({name for entry in entries for name in entry["matrix"]})),
        )
        for name_and_arch, entries in variants.items()
    ]
    header = [
        ("", "", "", "", "", "blocks", "instructions", "load", "", ""),
        (
            *("kernel", "arch", "variants", "registers", "spills"),
            *("an SM", "an output", "bits", "pipelined", "matrix"),
        ),
    ]
    return table([*header, *rows])


def _declare_profile(parser: Parser) -> None:
    parser.add_argument("--rounds", type=int, default=3, help="batches timed per worker and stage")
    parser.add_argument("--chart", type=str, default="", help="write a bar chart to this .png file")
    parser.add_argument("--trace", type=str, default="", help="write a profiler trace to this file")
    add_overwrite(parser)
    parser.add_pretrain_options()


def _profile(arguments: Namespace) -> Result:
    if arguments.config.train.kernels == "triton":
        import torch

        if not torch.cuda.is_available():
            raise UsageError("The interpreter's speed means nothing. Use --train.kernels auto.")
    os.environ.pop("TRITON_INTERPRET", None)
    from mocofast.bench.chart import write_bars
    from mocofast.bench.profiler import profile

    config = arguments.config
    inputs = [config.model.init or "", *arguments.config_files]
    guard = partial(_output, arguments.overwrite, config.data, inputs=inputs)
    chart = guard(arguments.chart, "a picture", "--chart") if arguments.chart else None
    trace = guard(arguments.trace, "timings", "--trace") if arguments.trace else None
    found = profile(config, arguments.rounds, trace)
    stages, grows = found["stages"], len(config.view_sizes) > 1

    def setting(timed: dict[str, Any]) -> str:
        return f"{timed['backend']} at {timed['image_size']} px" if grows else timed["backend"]

    if chart and os.environ.get("RANK", "0") == "0":
        culprit = setting(found), found["bottleneck"]
        bars = [
            (f"{setting(s)}: {s['stage']}", s["ms"], (setting(s), s["stage"]) == culprit)
            for s in stages
        ]
        write_bars(chart, bars, found["device"], "ms per batch")
    rows = [
        (setting(s), s["stage"], f"{s['ms']:,.1f}", figure(s["images_per_s"], "{:,.0f}"))
        for s in stages
    ]
    lines = [
        table([("backend", "stage", "ms per batch", "images/s"), *rows]),
        f"\nBottleneck (backend {setting(found)}): {found['bottleneck']}. {found['advice']}",
        f"Projected time for the whole run: {duration(3600 * found['projected_hours'])}.",
    ]
    return Result(found, "\n".join(lines))


COMMANDS = [
    Command("bench", "time each component beside its baselines", _declare_bench, _bench),
    Command("bench compare", "set two result folders side by side", _declare_compare, _compare),
    Command(
        "bench audit", "count what one step does; needs no GPU or data", _declare_audit, _audit
    ),
    Command(
        "profile", "time each stage alone, and name the bottleneck", _declare_profile, _profile
    ),
]
