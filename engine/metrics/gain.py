"""Whether a run helped: its rows of kNN accuracy on one sample, and their uncertainty."""

import math
from collections import Counter
from collections.abc import Sequence

from mocofast.engine.metrics.json_lines import Row

HIT, MISS, UNUSABLE = "1", "0", "-"
# For 95%. Each image is both a query and a neighbour, which up to doubles a count's variance.
_Z = 1.96 * math.sqrt(2)


def knn_row(step: int, hits: str, start: Row | None) -> Row:
    """`hits` has a character for each image of the sample. `start` is the row of step 0."""
    right, images = hits.count(HIT), len(hits) - hits.count(UNUSABLE)
    # Agresti and Coull's interval, which is not empty at 0% or 100%.
    share = (right + 2) / (images + 4)
    margin = _Z * math.sqrt(share * (1 - share) / (images + 4))
    row = {"step": step, "top1": 100 * right / images, "margin": 100 * margin, "images": images}
    change = _change(start["hits"], hits) if start else (None, None)
    return row | dict(zip(("change", "change_margin"), change, strict=True)) | {"hits": hits}


def _change(before: str, after: str) -> tuple[float, float]:
    """Only the images whose result changed add noise. The interval is Agresti and Min's."""
    pairs = Counter(pair for pair in zip(before, after, strict=True) if UNUSABLE not in pair)
    won, lost, images = pairs[MISS, HIT], pairs[HIT, MISS], pairs.total()
    margin = _Z * math.sqrt(won + lost + 1 - (won - lost) ** 2 / (images + 2)) / (images + 2)
    return 100 * (won - lost) / max(1, images), 100 * margin


def describe_gain(rows: Sequence[Row]) -> str:
    """The first row against the last."""
    first, last = rows[0], rows[-1]
    subject = f"kNN accuracy on {last['images']:,} of the run's images"
    if last["change"] is None:
        return f"{subject}: {_figure(last)} at step {last['step']}."
    change, margin = last["change"], last["change_margin"]
    verdict = "It helped" if change > 0 else "It made the features worse"
    if abs(change) <= margin:
        verdict = "No clear change"
    return (
        f"{subject}: {_figure(first)} before, {_figure(last)} after. "
        f"{verdict}: {change:+.1f} ± {margin:.1f} points, with 95% confidence."
    )


def _figure(row: Row) -> str:
    return f"{row['top1']:.1f}% ± {row['margin']:.1f}"
