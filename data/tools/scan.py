"""`data scan`: decode every image, and report formats, sizes and unusable files."""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

from mocofast.data.config import DataConfig
from mocofast.data.parallel.process_pool import map_in_processes
from mocofast.data.parallel.workers import chunked
from mocofast.data.source import Source
from mocofast.data.survey import Described, Survey, describe
from mocofast.data.unusable import Unusable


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
    for result in results:
        survey.add(result)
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
        "notes": survey.notes("images", range_fault),
    }
