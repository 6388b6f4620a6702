"""The `profile` command, which times each stage of training and names the bottleneck."""

import os
from functools import partial
from typing import Any

from jsonargparse import Namespace

from mocofast.arguments import Parser
from mocofast.base.errors import UsageError
from mocofast.base.terminal import duration
from mocofast.commands.command import Command, Result, add_overwrite, figure, guarded_output, table


def _declare_profile(parser: Parser) -> None:
    parser.add_argument(
        "--rounds",
        type=int,
        default=3,
        help="the number of batches that are timed for each stage and loader worker",
    )
    parser.add_argument(
        "--step_ms",
        type=float | None,
        help="run no model, and assume that a training step takes this many milliseconds",
    )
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
    from mocofast.bench.profile.profiler import profile
    from mocofast.bench.profile.trials import Remedy

    config = arguments.config
    inputs = [config.model.init or "", *arguments.config_files]
    guard = partial(guarded_output, arguments.overwrite, config.data, inputs=inputs)
    chart = guard(arguments.chart, "a picture", "--chart") if arguments.chart else None
    trace = guard(arguments.trace, "timings", "--trace") if arguments.trace else None
    found = profile(config, arguments.rounds, trace, arguments.step_ms)
    stages, grows = found["stages"], len(config.view_sizes) > 1

    def setting(timed: dict[str, Any]) -> str:
        return f"{timed['backend']} at {timed['image_size']} px" if grows else timed["backend"]

    if chart and os.environ.get("RANK", "0") == "0":
        culprit = setting(found), found["bottleneck"]
        bars = [
            (f"{setting(s)}: {s['stage']}", s["ms"], (setting(s), s["stage"]) == culprit)
            for s in stages
        ]
        write_bars(chart, bars, found["device"], f"ms per batch of {found['batch_size']:,}")
    rows = [
        (setting(s), s["stage"], f"{s['ms']:,.1f}", figure(s["images_per_s"], "{:,.0f}"))
        for s in stages
    ]
    lines = [
        f"Timed with a batch of {found['batch_size']:,} images.",
        *table([("backend", "stage", "ms per batch", "images/s"), *rows]).splitlines(),
        "",
        f"Bottleneck (backend {setting(found)}): {found['bottleneck']}. {found['verdict']}",
        *(f"- {Remedy(**remedy).describe()}" for remedy in found["remedies"]),
        *filter(None, [found.get("slowest_rank_finding"), *found["notes"]]),
        f"Projected time for the whole run: {duration(3600 * found['projected_hours'])}.",
    ]
    return Result(found, lines)


COMMANDS = [
    Command(
        "profile",
        "time each stage of training alone, and name the bottleneck",
        _declare_profile,
        _profile,
    )
]
