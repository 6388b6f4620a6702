"""The HTML report: one self-contained page of curves and tables, for one run or several."""

from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import yaml
from matplotlib.figure import Figure

from mocofast.base.errors import UsageError
from mocofast.base.outputs import Output
from mocofast.engine.checkpoint.run_folder import RunFolder
from mocofast.engine.config import flatten
from mocofast.engine.metrics.curve import Curve
from mocofast.engine.metrics.gain import comparable, describe_gain
from mocofast.engine.metrics.json_lines import Row, iter_rows, read_rows
from mocofast.engine.metrics.pages import COLORS, embedded, write_page

# For each metric: the chart's title, and the factor that turns a value into the title's unit.
_CHARTS = {
    "loss": ("Loss, against chance (dashed)", 1),
    "top1": ("Pretext accuracy, %", 1),
    "spread": ("Spread of the queries (0 is a collapse)", 1),
    "effective_rank": ("Effective rank of the keys", 1),
    "grad_norm": ("Gradient norm", 1),
    "knn_top1": ("kNN accuracy, %", 1),
    "lr": ("Learning rate", 1),
    "images_per_s": ("Throughput, images/s", 1),
    "data_wait": ("Data wait, %", 100),
}
_SPEEDS = "images_per_s", "data_wait"
_MOST_WARNINGS, _MOST_UNUSABLE = 200, 20


class Excerpt(NamedTuple):
    rows: list[Row]
    left_out: int


@dataclass(frozen=True)
class Run:
    name: str
    color: str
    settings: dict[str, Any]
    curves: dict[str, Curve]
    medians: dict[str, float]
    # The kNN rows of `monitor.val` if there are any, or else those of the run's own images.
    knn: list[Row]
    # Whether to say if the run helped. With a monitor, only the monitor's rows may decide that.
    has_verdict: bool
    warnings: Excerpt
    unusable: Excerpt

    @property
    def before(self) -> Row:
        return next((row for row in self.knn if row["step"] == 0), {})

    @property
    def after(self) -> Row:
        return next((row for row in reversed(self.knn) if row["step"] > 0), {})

    def summary(self) -> dict[str, float | None]:
        """Return the run's headline figures: each metric's last value, and kNN before and after.

        Throughput and data wait are given as their medians over the run instead.
        """
        last = {key: curve.last for key, curve in self.curves.items()}
        gain = {
            "knn_before": self.before.get("top1"),
            "knn_before_margin": self.before.get("margin"),
            "knn_after": self.after.get("top1"),
            "knn_after_margin": self.after.get("margin"),
            "knn_change_margin": self.after.get("change_margin"),
        }
        return last | self.medians | gain


def read_run(path: str | Path, number: int = 0) -> Run:
    folder = RunFolder(path)
    if not folder.config.is_file():
        raise UsageError(
            f"{path} is not a run folder: it has no config.yaml. Give pretrain's --out."
        )
    settings = flatten(yaml.safe_load(folder.config.read_bytes()))
    del settings["out"]
    curves = {key: Curve() for key in ("step", "chance_loss", *_CHARTS)}
    speeds = {key: array("d") for key in _SPEEDS}  # These keep every value, for a median.
    for row in iter_rows(folder.metrics, "step"):
        for key, curve in curves.items():
            if (value := row.get(key)) is not None:
                curve.add(row["step"], value)
                if key in speeds:
                    speeds[key].append(value)
    monitored = read_rows(folder.monitor, "top1") if settings.get("monitor.val") else []
    sampled = read_rows(folder.knn, "top1")
    # In a stored row with no `groups`, an image's related images could vote for it, so such rows
    # are left out.
    if settings.get("data.group_column"):
        sampled = [row for row in sampled if "groups" in row]
    return Run(
        name=str(path),
        color=COLORS[number % len(COLORS)],
        settings=settings,
        curves=curves,
        medians={key: float(np.median(values)) for key, values in speeds.items() if values},
        knn=comparable(monitored or sampled),
        has_verdict=bool(monitored) or not settings.get("monitor.val"),
        warnings=_excerpt(iter_rows(folder.warnings, "step"), _MOST_WARNINGS),
        unusable=_excerpt(iter_rows(folder.unusable, "path"), _MOST_UNUSABLE),
    )


def _excerpt(rows: Iterator[Row], most: int) -> Excerpt:
    return Excerpt(list(islice(rows, most)), sum(1 for _ in rows))


def write_report(
    paths: Sequence[str | Path], out: str | Path, overwrite: bool = False
) -> list[Run]:
    inputs = [file for path in paths for file in RunFolder(path).path.glob("*.jsonl")]
    output = Output(out, "a report", overwrite, inputs + [RunFolder(path).config for path in paths])
    runs = [read_run(path, number) for number, path in enumerate(paths)]
    first = runs[0].settings
    differing = [key for key in first if any(run.settings.get(key) != first[key] for run in runs)]
    write_page(
        "report.html",
        output,
        runs=runs,
        describe_gain=describe_gain,
        charts={title: _chart(runs, key, factor) for key, (title, factor) in _CHARTS.items()},
        differing=differing,
        shared={key: value for key, value in first.items() if key not in differing},
    )
    return runs


def _chart(runs: list[Run], key: str, factor: float) -> str | None:
    """Plot the metric `key` of all runs as base64-encoded SVG, or return None if no run has it.

    The chart holds no text from the user, such as a run's name: the page's table is the legend.
    """
    figure = Figure(figsize=(4.6, 2.9), layout="constrained")
    axes = figure.subplots()
    for run in runs:
        if points := run.curves[key].points():
            steps, values = [step for step, _ in points], [factor * value for _, value in points]
            axes.plot(steps, values, color=run.color, marker="o" if len(steps) < 20 else "", ms=4)
            if key == "loss" and (chance := run.curves["chance_loss"].last):
                axes.axhline(chance, color=run.color, ls="--", lw=0.8)
        elif key == "knn_top1" and run.knn:
            steps, values, margins = (
                [row[k] for row in run.knn] for k in ("step", "top1", "margin")
            )
            axes.errorbar(steps, values, margins, color=run.color, marker="o", ms=4, capsize=3)
    if not axes.lines:
        return None
    if key in ("images_per_s", "data_wait", "lr", "spread", "effective_rank", "grad_norm"):
        axes.set_ylim(bottom=0)
    axes.set_xlim(left=0)
    axes.set_xlabel("step")
    return embedded(axes)
