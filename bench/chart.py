"""Horizontal bar charts for the `bench` and `profile` commands."""

from collections.abc import Sequence

from matplotlib.figure import Figure

from mocofast.base.outputs import Output


def write_bars(
    output: Output,
    bars: Sequence[tuple[str, float, bool]],
    title: str,
    unit: str,
    line: float | None = None,
) -> None:
    """Draw a horizontal bar chart, and write it to `output` as a PNG.

    Each bar is (label, value, whether to highlight it). `line` draws a vertical line at a reference
    value.
    """
    labels, values, marked = zip(*bars, strict=True)
    figure = Figure(figsize=(10, 1.3 + 0.28 * len(bars)), layout="constrained")
    axes = figure.subplots()
    drawn = axes.barh(labels, values, color=["#d55e00" if mark else "#0072b2" for mark in marked])
    axes.bar_label(drawn, fmt="{:,.2f}", padding=3)
    if line is not None:
        axes.axvline(line, color="black", lw=0.8)
    axes.set(title=title, xlabel=unit, ylim=(len(bars) - 0.4, -0.6))
    axes.margins(x=0.12)
    axes.spines[["top", "right"]].set_visible(False)
    with output.write("png") as file:
        figure.savefig(file, format="png", dpi=120)
