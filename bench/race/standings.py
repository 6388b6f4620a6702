"""Each recipe's curve of accuracy against time in a race, and the candidate's lead over rivals."""

import math
from collections.abc import Iterable, Sequence
from itertools import groupby, pairwise
from statistics import mean, stdev
from typing import Literal, NamedTuple

import numpy as np

Metric = Literal["knn", "linear"]
METRICS: dict[Metric, str] = {"knn": "kNN accuracy", "linear": "linear probe"}


class Finish(NamedTuple):
    """The settings, training time and accuracy of one run in a race.

    A run that diverged has no accuracy.
    """

    recipe: str
    budget: float  # In minutes.
    lr_scale: float
    seed: int
    epochs: float
    minutes: float
    knn: float | None = None
    linear: float | None = None
    knn_margin: float | None = None  # The 95% margin of `knn`, in percentage points.
    linear_margin: float | None = None
    scoring: int | None = None  # A checksum of the images, labels and features that scored it.

    def margin(self, metric: Metric) -> float:
        return getattr(self, f"{metric}_margin") or 0.0


class Point(NamedTuple):
    """One point on a recipe's curve: the result of its best learning rate at one time budget.

    The minutes and the accuracy are means over the seeds.
    """

    recipe: str
    budget: float
    lr_scale: float
    seeds: int
    minutes: float
    accuracy: float
    margin: float  # The 95% margin from the scored images, widened by the spread between seeds.


class Lead(NamedTuple):
    """How many times sooner the candidate reaches the accuracy of the best rival at one budget.

    If that accuracy lies beyond either end of the candidate's curve, `ratio` is only a bound. The
    result is a `tie`, with a ratio of 1, if the two accuracies at the rival's time are within their
    margins of each other.
    """

    rival: Point
    ratio: float
    bound: Literal["", "at least", "less than"]
    tie: bool = False


def curve(finishes: Iterable[Finish], recipe: str, metric: Metric) -> list[Point]:
    scored = [f for f in finishes if f.recipe == recipe and getattr(f, metric) is not None]
    best: dict[float, Point] = {}
    by_setting = sorted(scored, key=lambda f: (f.budget, f.lr_scale))
    for (budget, lr_scale), group in groupby(by_setting, key=lambda f: (f.budget, f.lr_scale)):
        seeds = list(group)
        minutes, accuracy = (mean(getattr(f, name) for f in seeds) for name in ("minutes", metric))
        spread = stdev(getattr(f, metric) for f in seeds) if seeds[1:] else 0.0
        of_images = mean(f.margin(metric) for f in seeds)
        margin = math.hypot(of_images, 1.96 * spread / math.sqrt(len(seeds)))
        point = Point(recipe, budget, lr_scale, len(seeds), minutes, accuracy, margin)
        best[budget] = max(best.get(budget, point), point, key=lambda each: each.accuracy)
    return sorted(best.values(), key=lambda point: point.minutes)


def leads(finishes: Sequence[Finish], candidate: str, metric: Metric) -> list[Lead]:
    ours = curve(finishes, candidate, metric)
    rivals = sorted({finish.recipe for finish in finishes} - {candidate})
    points = [point for rival in rivals for point in curve(finishes, rival, metric)]
    by_budget = {p.budget: p for p in sorted(points, key=lambda p: (p.budget, p.accuracy))}
    return [_lead(ours, rival) for rival in by_budget.values()] if ours else []


def _lead(ours: list[Point], rival: Point) -> Lead:
    """Return how many times sooner the curve `ours` reaches the accuracy of `rival`.

    Between two points of the curve, accuracy is interpolated linearly in the logarithm of the time.
    """
    when, times = math.log(rival.minutes), [math.log(point.minutes) for point in ours]
    accuracy = np.interp(when, times, [point.accuracy for point in ours])
    margin = np.interp(when, times, [point.margin for point in ours])
    if abs(accuracy - rival.accuracy) < math.hypot(margin, rival.margin):
        return Lead(rival, 1.0, "", tie=True)
    if ours[0].accuracy >= rival.accuracy:
        return Lead(rival, rival.minutes / ours[0].minutes, "at least")
    for before, after in pairwise(ours):
        if after.accuracy >= rival.accuracy:
            share = (rival.accuracy - before.accuracy) / (after.accuracy - before.accuracy)
            minutes = before.minutes * math.pow(after.minutes / before.minutes, share)
            return Lead(rival, rival.minutes / minutes, "")
    return Lead(rival, rival.minutes / ours[-1].minutes, "less than")


def describe(lead: Lead, candidate: str) -> str:
    rival, ratio = lead.rival, f"{lead.bound} {lead.ratio:.1f}".strip()
    result = f"{candidate} gets there {ratio} times as fast."
    if lead.bound == "at least" and lead.ratio < 1:
        result = f"{candidate} is ahead, in a run that took {1 / lead.ratio:.1f} times as long."
    if lead.tie:
        result = f"That is a tie: {candidate}'s curve is within the margins there."
    return (
        f"{rival.recipe} has {rival.accuracy:.1f}% ± {rival.margin:.1f} after "
        f"{rival.minutes:.3g} minutes. {result}"
    )
