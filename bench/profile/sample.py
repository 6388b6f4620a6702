"""Choosing a few files that stand for a whole dataset, and finding their format and size."""

from collections import Counter
from functools import partial
from statistics import mean
from typing import NamedTuple

import numpy as np

from mocofast.base.errors import UsageError
from mocofast.data.config import DataConfig
from mocofast.data.decode import picture_of
from mocofast.data.images.errors import UnusableImage
from mocofast.data.index.index import Index
from mocofast.data.parallel.workers import map_in_threads
from mocofast.data.randomness import Ints
from mocofast.data.sampling.order import random_order
from mocofast.data.source import READS_AT_ONCE
from mocofast.data.tools.scan import OUTLIER_FACTOR, weighted_median

_FILES, _SIZED_FILES = 32, 512


class Sample(NamedTuple):
    """A few of a dataset's image files, and a summary of their format and size.

    The summary weights each image by its pixels, since those make the work of decoding.
    """

    files: list[bytes]
    format: str  # The file format that holds the most pixels, such as "PNG".
    longer_side: float  # The weighted median of an image's longer side, in pixels.
    is_8_bit_rgb: bool  # Whether the images are 8-bit RGB, so that JPEG files could hold them.
    outliers: str  # A message, if a few large files hold most of the dataset's bytes.

    @property
    def stored_bytes(self) -> float:
        """The mean size of a sampled file, in bytes."""
        return mean(map(len, self.files))


def take_sample(index: Index, config: DataConfig) -> Sample:
    """Read `_FILES` files whose sizes are spread as those of the whole dataset are.

    A random choice would often miss the rare large files that take most of the time. So
    `_SIZED_FILES` random files are sorted by size, and one is read from each equal part of them.
    """
    samples = random_order(np.arange(min(_SIZED_FILES, len(index))), len(index), seed=0, epoch=0)
    sizes = np.array(list(map_in_threads(partial(_bytes_of, index), samples, READS_AT_ONCE)))
    parts = np.array_split(np.argsort(sizes), min(_FILES, len(samples)))
    typical = [part[np.abs(sizes[part] - sizes[part].mean()).argmin()] for part in parts]

    files, formats, sides, has_deep = [], Counter[str](), Counter[int](), False
    for data in index.wait_for(sorted(samples[typical].tolist())):
        try:
            if isinstance(data, UnusableImage):
                raise data
            picture = picture_of(data, config)
        except UnusableImage:
            continue
        files.append(data)
        height, width, _ = picture.pixels.shape
        formats[picture.kind.split()[0].replace("MPO", "JPEG")] += height * width
        sides[max(height, width)] += height * width
        has_deep |= picture.deep is not None
    if not files:
        raise UsageError(f"No sampled file is usable. {index.how_to_list_unusable}")
    return Sample(
        files=files,
        format=formats.most_common(1)[0][0],
        longer_side=weighted_median(sides),
        is_8_bit_rgb=config.channels == 3 and not has_deep,
        outliers=_outliers(index, samples, sizes),
    )


def _bytes_of(index: Index, sample: int) -> int:
    _, span = index.locate(int(sample))
    return span[2] if span else max(0, index.place.store.stamp(index.file_of(int(sample))).size)


def _outliers(index: Index, samples: Ints, sizes: Ints) -> str:
    are_large = sizes > OUTLIER_FACTOR * np.median(sizes)
    if 2 * sizes[are_large].sum() <= sizes.sum():
        return ""
    return (
        f"{are_large.sum()} of {len(samples)} sampled files hold "
        f"{sizes[are_large].sum() / sizes.sum():.0%} of the bytes. One of them is "
        f"{index.path(int(samples[sizes.argmax()]))}, and `mocofast data scan --json` lists them."
    )
