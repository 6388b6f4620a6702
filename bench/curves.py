"""Plots of a benchmark sweep: time, bandwidth and memory against size, with the roofline."""

from collections import defaultdict
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

from mocofast.base.outputs import Output
from mocofast.bench.sweep import KEYS

Row = dict[str, Any]
Series = dict[str, dict[int, Row]]  # Result rows, by contender and then by size.

_PANELS = {"ms": "ms", "gb_per_s": "GB/s, of the least bytes needed", "extra_mb": "extra MB"}
_MEASURES = (*_PANELS, "forward_ms", "iqr_ms")
_BEYOND_THE_ROOFLINE = (
    "beats the roofline: its\ndata stayed in a cache, or\nthe roofline was measured low"
)


def write_curves(output: Output, rows: list[Row], key: str, title: str) -> None:
    with output.write("png") as file:
        draw_curves(rows, key, title).savefig(file, format="png", dpi=110)


def draw_curves(rows: list[Row], key: str, title: str) -> Figure:
    """Return a figure that plots time, bandwidth and extra memory against the swept size `key`.

    It has one row of panels for each benchmark and each combination of the other swept sizes.
    """
    groups: dict[str, list[Row]] = defaultdict(list)
    for row in rows:
        others = [f"{name}={value}" for name, value in row["sweep"].items() if name != key]
        groups[", ".join(filter(None, [row["component"], row["variant"], *others]))].append(row)
    figure = Figure(figsize=(15, 0.5 + 3.3 * len(groups)), layout="constrained")
    figure.suptitle(f"{title}\nPoints are medians, and each bar is as long as the IQR.")
    grid = figure.subplots(len(groups), len(_PANELS), squeeze=False)
    for panels, (name, own) in zip(grid, groups.items(), strict=True):
        series = _series(own, key)
        for axes, measure in zip(panels, _PANELS, strict=True):
            _draw(axes, series, measure)
            axes.set(xlabel=f"{key}: {KEYS[key]}", ylabel=_PANELS[measure])
        panels[0].set_title(name, loc="left", fontweight="bold")
        panels[0].legend(loc="upper right", bbox_to_anchor=(-0.2, 1), frameon=False)
    return figure


def _series(rows: list[Row], key: str) -> Series:
    """Regroup result rows into one curve for each contender, each baseline and the roofline."""
    series: Series = defaultdict(dict)
    for row in rows:
        size = row["sweep"][key]
        series[row["contender"]][size] = row
        if row["baseline"]:
            series[row["baseline"]][size] = {m: row.get(f"baseline_{m}") for m in _MEASURES}
        if "roofline_share" in row:
            share = row["roofline_share"]
            series["roofline"][size] = {
                "ms": row["ms"] * share,
                "gb_per_s": row["gb_per_s"] / share,
            }
    return series


def _draw(axes: Axes, series: Series, measure: str) -> None:
    def line(points: dict[int, Row], measure: str, **style: Any) -> bool:
        known = _known(points, measure)
        return bool(known and axes.plot(list(known), list(known.values()), **style))

    names = sorted(series, key=lambda name: (not name.startswith("ours"), name == "roofline", name))
    has_forward = False
    for number, name in enumerate(names):
        if name == "roofline":
            line(series[name], measure, color="black", lw=1, ls="--", label=name)
            continue
        line(series[name], measure, color=f"C{number}", marker="o", ms=4, label=name)
        if measure != "extra_mb":
            _draw_spread(axes, series[name], measure, f"C{number}")
        if measure == "ms":
            has_forward |= line(series[name], "forward_ms", color=f"C{number}", lw=1, ls=":")
    if has_forward:
        axes.plot([], [], color="grey", lw=1, ls=":", label="forward alone")
    if measure != "extra_mb":
        _ring_beyond_roofline(axes, series, measure)
    if not axes.lines:
        axes.set_axis_off()
        return
    sizes = sorted({size for points in series.values() for size in points})
    axes.set(xscale="log", yscale="log" if measure == "ms" else "linear")
    axes.set_xticks(sizes, [f"{size:,}" for size in sizes])
    axes.set_xticks([], minor=True)
    if measure == "ms":
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axes.yaxis.set_major_formatter("{x:,g}")
        axes.set_yticks([], minor=True)
    else:
        axes.set_ylim(bottom=0)
    axes.spines[["top", "right"]].set_visible(False)


def _known(points: dict[int, Row], measure: str) -> dict[int, float]:
    return {size: p[measure] for size, p in sorted(points.items()) if p.get(measure) is not None}


def _draw_spread(axes: Axes, points: dict[int, Row], measure: str, color: str) -> None:
    """Draw an error bar as long as the interquartile range on each point of a curve.

    Bandwidth is computed from the time, so its bars use the time's relative spread.
    """
    if known := _known(points, measure):
        shares = ((points[size].get("iqr_ms") or 0) / (points[size]["ms"] or 1) for size in known)
        halves = [value * share / 2 for value, share in zip(known.values(), shares, strict=True)]
        axes.errorbar(
            list(known), list(known.values()), halves, fmt="none", ecolor=color, capsize=3
        )


def _ring_beyond_roofline(axes: Axes, series: Series, measure: str) -> None:
    """Circle every plotted point, ours or a baseline's, that is faster than the roofline allows."""
    least_ms = _known(series.get("roofline", {}), "ms")
    beyond = [
        (size, value)
        for points in series.values()
        for size, value in _known(points, measure).items()
        if points[size]["ms"] < least_ms.get(size, 0)
    ]
    if beyond:
        sizes, values = zip(*beyond, strict=True)
        axes.plot(sizes, values, "o", ms=12, mfc="none", mec="red", label=_BEYOND_THE_ROOFLINE)
