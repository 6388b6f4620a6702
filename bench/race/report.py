"""A race's HTML report: accuracy against training time, the candidate's speed-ups, and all runs."""

from collections.abc import Sequence

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FormatStrFormatter, LogLocator, NullFormatter

from mocofast.base.outputs import Output
from mocofast.bench.race.record import Record
from mocofast.bench.race.standings import METRICS, Finish, Metric, curve, describe, leads
from mocofast.engine.metrics.pages import COLORS, embedded, write_page


def write_report(record: Record, candidate: str, output: Output) -> None:
    finishes = list(record.standing.values())
    sections = [
        {
            "title": title,
            "chart": embedded(chart(finishes, metric, record.untrained)),
            "leads": [describe(lead, candidate) for lead in leads(finishes, candidate, metric)],
        }
        for metric, title in METRICS.items()
        if any(getattr(finish, metric) is not None for finish in finishes)
    ]
    runs = sorted(finishes, key=lambda finish: finish[:4])
    write_page("race.html", output, course=record.course, sections=sections, finishes=runs)


def chart(finishes: Sequence[Finish], metric: Metric, untrained: Finish | None = None) -> Axes:
    """Plot accuracy against training time, with one line for each recipe.

    A line joins the results of the best learning rate at each budget, with 95% margins. Every run
    is also a faint dot, and the `untrained` network's accuracy is a dashed line.
    """
    axes = Figure(figsize=(6, 3.8), layout="constrained").subplots()
    for recipe, color in zip(sorted({finish.recipe for finish in finishes}), COLORS, strict=False):
        if points := curve(finishes, recipe, metric):
            minutes, accuracies = [p.minutes for p in points], [p.accuracy for p in points]
            margins = [p.margin for p in points]
            axes.errorbar(
                minutes, accuracies, margins, fmt="o-", color=color, label=recipe, capsize=3
            )
            runs = [(f.minutes, getattr(f, metric)) for f in finishes if f.recipe == recipe]
            axes.plot(*zip(*runs, strict=True), ".", color=color, alpha=0.35)
    if untrained and (level := getattr(untrained, metric)) is not None:
        margin = untrained.margin(metric)
        axes.axhline(level, color="grey", linestyle="--", label="untrained")
        axes.axhspan(level - margin, level + margin, color="grey", alpha=0.12, linewidth=0)
    axes.set(xscale="log", xlabel="training time, minutes", ylabel=f"{METRICS[metric]}, %")
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.xaxis.set_major_formatter(FormatStrFormatter("%g"))
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.legend(frameon=False)
    return axes
