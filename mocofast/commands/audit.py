"""The `bench audit` command, which counts the work of one training step without a GPU."""

import os
from collections import defaultdict
from typing import Any

from jsonargparse import Namespace

from mocofast.arguments import Parser
from mocofast.base.errors import UsageError
from mocofast.commands.command import Command, Result, table


def _declare_audit(parser: Parser) -> None:
    parser.add_argument(
        "--world-size", "--world_size", type=int, default=1, help="the number of ranks to assume"
    )
    parser.add_argument(
        "--sm",
        nargs="*",
        type=int,
        default=[90],
        help="the GPU compute capabilities to compile the kernels for, such as 90 for an H100",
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
    """Return a text table of compiler statistics, with a row for each kernel and GPU architecture.

    Where a kernel has several compiled variants, each number is the worst among them.
    """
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


COMMANDS = [
    Command(
        "bench audit",
        "count one step's launches, bytes and FLOPs, with no GPU or data",
        _declare_audit,
        _audit,
    )
]
