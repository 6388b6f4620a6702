"""`data scan`: decode every image, and report formats, sizes and unusable files."""

import heapq
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

from mocofast.data.config import DataConfig
from mocofast.data.parallel.process_pool import map_in_processes
from mocofast.data.parallel.workers import chunked
from mocofast.data.source import Source
from mocofast.data.survey import Described, Survey, describe
from mocofast.data.unusable import Unusable

# An image is an outlier if it is more than this many times as large as the median image.
OUTLIER_FACTOR = 16
_MOST_OUTLIERS_LISTED = 1000


class _Large(NamedTuple):
    pixels: int
    path: str
    size: str
    format: str


def _describe_all(source: Source, config: DataConfig, samples: range) -> list[Described | Unusable]:
    return list(map(partial(describe, source, config), samples, source.wait_for(samples)))


def scan(source: Source, config: DataConfig, workers: int) -> Iterator[Described | Unusable]:
    describe_all = partial(_describe_all, source, config)
    for found in map_in_processes(describe_all, chunked(len(source), 64), workers):
        yield from found


def summarise(
    results: Iterable[Described | Unusable], config: DataConfig, range_fault: str | None = None
) -> dict[str, Any]:
    """Return the report of `data scan`: the formats, sizes, unusable files, value range and notes.

    `range_fault` describes a problem with the config's value range, if that range was measured.
    """
    survey = Survey(config)
    largest: list[_Large] = []  # This is a heap.
    for result in results:
        survey.add(result)
        if isinstance(result, Described):
            push = heapq.heappush if len(largest) < _MOST_OUTLIERS_LISTED else heapq.heappushpop
            size = f"{result.width} x {result.height}"
            push(largest, _Large(result.width * result.height, result.path, size, result.kind))
    outliers, outlier_notes = _outliers(survey.sizes, sorted(largest, reverse=True))
    picks = {}
    if sizes := survey.sizes:
        by_area = sorted(sizes, key=lambda size: size[0] * size[1])
        commonest = max(sizes, key=sizes.__getitem__)
        picks = {"smallest": by_area[0], "commonest": commonest, "largest": by_area[-1]}
    return {
        "usable": survey.kinds.total(),
        "formats": dict(survey.kinds.most_common()),
        "sizes": {name: f"{width} x {height}" for name, (width, height) in picks.items()},
        "unusable": [each.as_row() for each in survey.unusable],
        "value_range": survey.contrast.range_to_set(),
        "outliers": outliers,
        "notes": survey.notes("images", range_fault) + outlier_notes,
    }


def _outliers(
    sizes: Counter[tuple[int, int]], largest: list[_Large]
) -> tuple[list[dict[str, Any]], list[str]]:
    """Return a row for each outlier and a note about them, if they hold most of all pixels."""
    areas = Counter[int]()
    for (width, height), count in sizes.items():
        areas[width * height] += count
    limit = OUTLIER_FACTOR * weighted_median(areas) if areas else 0
    large = {area: count for area, count in areas.items() if area > limit}
    their_pixels, all_pixels = (sum(a * n for a, n in each.items()) for each in (large, areas))
    if 2 * their_pixels <= all_pixels:
        return [], []
    rows = [each._asdict() for each in largest if each.pixels > limit]
    note = (
        f"{sum(large.values()):,} of {areas.total():,} images hold {their_pixels / all_pixels:.0%} "
        f"of all pixels, and so take most of the time of decoding. --json lists them as "
        f"`outliers`. One of them is {largest[0].path} ({largest[0].size}, {largest[0].format}). "
        "`mocofast data pack --max_side N --jpeg` makes a smaller copy. For N, take 2.3 times the "
        "resolution that you train at."
    )
    return rows, [note]


def weighted_median(weights: Counter[int]) -> int:
    """Return the smallest key at which the weights, summed from below, reach half their total."""
    keys = sorted(weights)
    return keys[bisect_left(list(accumulate(weights[key] for key in keys)), weights.total() / 2)]
