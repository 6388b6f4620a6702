"""Finding a dataset's typical image format and size, from a few files spread evenly over it."""

from collections import Counter
from statistics import mean, median
from typing import NamedTuple

import numpy as np

from mocofast.base.errors import UsageError
from mocofast.data.config import DataConfig
from mocofast.data.decode import picture_of
from mocofast.data.images.errors import UnusableImage
from mocofast.data.index.index import Index

_FILES = 32


class Sample(NamedTuple):
    """A few of a dataset's image files, and a summary of their format and size."""

    files: list[bytes]
    format: str  # The commonest file format, such as "PNG".
    longer_side: float  # The median length of an image's longer side, in pixels.
    is_8_bit_rgb: bool  # Whether the images are 8-bit RGB, so that JPEG files could hold them.

    @property
    def stored_bytes(self) -> float:
        """The mean size of a sampled file, in bytes."""
        return mean(map(len, self.files))


def take_sample(index: Index, config: DataConfig) -> Sample:
    files, formats, shapes, has_deep = [], Counter[str](), [], False
    for data in index.wait_for(sorted(set(map(int, np.linspace(0, len(index) - 1, _FILES))))):
        try:
            if isinstance(data, UnusableImage):
                raise data
            picture = picture_of(data, config)
        except UnusableImage:
            continue
        files.append(data)
        formats[picture.kind.split()[0].replace("MPO", "JPEG")] += 1
        shapes.append(picture.pixels.shape)
        has_deep |= picture.deep is not None
    if not files:
        raise UsageError(f"No sampled file is usable. {index.how_to_list_unusable}")
    return Sample(
        files=files,
        format=formats.most_common(1)[0][0],
        longer_side=median(max(shape[:2]) for shape in shapes),
        is_8_bit_rgb=config.channels == 3 and not has_deep,
    )
