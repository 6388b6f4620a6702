"""`data scan`: decode every image, and report formats, sizes and unusable files."""

from collections import Counter
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

from mocofast.data.decode import read_picture
from mocofast.data.images.errors import UnusableImage
from mocofast.data.sources.index import Index
from mocofast.data.sources.unusable import Unusable
from mocofast.data.workers import chunked, map_in_processes


class Described(NamedTuple):
    format: str
    height: int
    width: int


def _describe(index: Index, max_pixels: int, samples: range) -> list[Described | Unusable]:
    found: list[Described | Unusable] = []
    for sample in samples:
        try:
            picture = read_picture(index.read(sample), max_pixels)
            found.append(Described(picture.kind, *picture.pixels.shape[:2]))
        except UnusableImage as error:
            found.append(Unusable(sample, index.path(sample), str(error)))
    return found


def scan(index: Index, max_pixels: int, workers: int) -> Iterator[Described | Unusable]:
    describe = partial(_describe, index, max_pixels)
    for found in map_in_processes(describe, chunked(len(index), 64), workers):
        yield from found


def summarise(results: Iterator[Described | Unusable]) -> dict[str, Any]:
    formats, sizes, unusable = Counter[str](), Counter[tuple[int, int]](), []
    for result in results:
        if isinstance(result, Unusable):
            unusable.append({"path": result.path, "reason": result.reason})
        else:
            formats[result.format] += 1
            sizes[result.width, result.height] += 1
    picks = {}
    if sizes:
        by_area = sorted(sizes, key=lambda size: size[0] * size[1])
        commonest = max(sizes, key=sizes.__getitem__)
        picks = {"smallest": by_area[0], "commonest": commonest, "largest": by_area[-1]}
    return {
        "usable": formats.total(),
        "formats": dict(formats.most_common()),
        "sizes": {name: f"{width} x {height}" for name, (width, height) in picks.items()},
        "unusable": unusable,
    }
