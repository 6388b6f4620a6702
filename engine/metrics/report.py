"""One self-contained HTML page of curves and tables, for one run or several."""

import io
import math
from base64 import b64encode
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from statistics import mean, median
from typing import Any

import jinja2
import yaml
from matplotlib.figure import Figure

from mocofast.engine.checkpoint.run_folder import RunFolder
from mocofast.engine.config import flatten
from mocofast.engine.metrics.json_lines import Row, read_rows
from mocofast.errors import UsageError
from mocofast.files import atomic_write
from mocofast.outputs import check_output

_COLORS = (
    *("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9"),
    *("#332288", "#882255", "#999933", "#000000", "#44aa99", "#777777"),
)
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
_MOST_POINTS = 600


@dataclass(frozen=True)
class Run:
    name: str
    color: str
    settings: dict[str, Any]
    rows: list[Row]
    warnings: list[Row]
    unusable: list[Row]

    def series(self, key: str) -> list[tuple[int, float]]:
        return [(row["step"], row[key]) for row in self.rows if row.get(key) is not None]

    def summary(self) -> dict[str, float | None]:
        """The last value of each metric, and of the two speeds their median."""
        summary: dict[str, float | None] = {}
        for key in ("step", "chance_loss", *_CHARTS):
            values = [value for _, value in self.series(key)]
            if not values:
                summary[key] = None
            elif key in ("images_per_s", "data_wait"):
                summary[key] = median(values)
            else:
                summary[key] = values[-1]
        return summary


def read_run(path: str | Path, number: int = 0) -> Run:
    folder = RunFolder(path)
    if not folder.config.is_file():
        raise UsageError(f"{path} is no run folder: it has no config.yaml. Give pretrain's --out.")
    settings = flatten(yaml.safe_load(folder.config.read_bytes()))
    del settings["out"]
    keys = {folder.metrics: "step", folder.warnings: "step", folder.unusable: "path"}
    logs = (read_rows(file, required) for file, required in keys.items())
    return Run(str(path), _COLORS[number % len(_COLORS)], settings, *logs)


def write_report(paths: Sequence[str | Path], out: Path) -> list[Run]:
    check_output(out, "a report")
    runs = [read_run(path, number) for number, path in enumerate(paths)]
    first = runs[0].settings
    differing = [key for key in first if any(run.settings.get(key) != first[key] for run in runs)]
    source = resources.files("mocofast").joinpath("report.html").read_text("utf-8")
    page = jinja2.Template(source, autoescape=True, trim_blocks=True).render(
        runs=runs,
        charts={title: _chart(runs, key, factor) for key, (title, factor) in _CHARTS.items()},
        differing=differing,
        shared={key: value for key, value in first.items() if key not in differing},
    )
    with atomic_write(out) as file:
        file.write(page.encode(errors="backslashreplace"))
    return runs


def _chart(runs: list[Run], key: str, factor: float) -> str | None:
    """Base64 SVG. It holds no text of the user's: the page's table is the legend."""
    figure = Figure(figsize=(4.6, 2.9), layout="constrained")
    axes = figure.subplots()
    for run in runs:
        if points := run.series(key):
            stride = math.ceil(len(points) / _MOST_POINTS)
            windows = [points[at : at + stride] for at in range(0, len(points), stride)]
            steps = [window[-1][0] for window in windows]
            values = [factor * mean(value for _, value in window) for window in windows]
            axes.plot(steps, values, color=run.color, marker="o" if len(steps) < 20 else "", ms=4)
            if key == "loss":
                axes.axhline(run.rows[-1]["chance_loss"], color=run.color, ls="--", lw=0.8)
    if not axes.lines:
        return None
    if key in ("images_per_s", "data_wait", "lr", "spread", "effective_rank", "grad_norm"):
        axes.set_ylim(bottom=0)
    axes.set_xlim(left=0)
    axes.set_xlabel("step")
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    svg = io.BytesIO()
    figure.savefig(svg, format="svg", metadata={"Date": None})
    return b64encode(svg.getvalue()).decode()
