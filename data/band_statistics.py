"""Each band's range and normalisation, measured on a fixed sample, for images that are not RGB."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import numpy as np

from mocofast.data.config import DataConfig
from mocofast.data.decode import Picture, read_picture
from mocofast.data.images.bands import Values
from mocofast.data.images.errors import UnusableImage
from mocofast.data.sampling.order import random_order
from mocofast.data.source import Source

_FILES, _PIXELS_OF_EACH = 128, 4096
_OUTLIERS = 0.001  # At each end: hot and dead pixels.
_NO_DATA = 1e30  # Float rasters mark gaps with their type's extremes, or with NaN.
_LEAST_STD = 0.01


def with_measured_range(source: Source, config: DataConfig) -> DataConfig:
    """Unless it is given, or the images are RGB or have 8 bits."""
    if config.channels == 3 or config.value_range:
        return config
    deep = [_some_of(each.deep.colors) for each in _pictures(source, config) if each.deep]
    if not deep:
        return config
    # A colour picture that becomes grey has one range for its three bands.
    bands = np.concatenate([rows.reshape(-1, config.channels) for rows in deep]).T
    return replace(config, value_range=tuple(map(_span, bands)))


def mean_and_std(source: Source, config: DataConfig) -> tuple[tuple[float, ...], ...]:
    """On a scale of 0 to 1, of the pictures as that range shows them."""
    pixels = [_some_of(each.pixels) for each in _pictures(source, config)]
    rows = np.concatenate(pixels or [np.zeros((1, config.channels))]) / 255
    statistics = rows.mean(0), rows.std(0).clip(min=_LEAST_STD)
    return tuple(tuple(each.round(4).tolist()) for each in statistics)


def _pictures(source: Source, config: DataConfig) -> Iterator[Picture]:
    samples = random_order(np.arange(min(_FILES, len(source))), len(source), seed=0, epoch=0)
    for sample in samples.tolist():
        (data,) = source.wait_for([sample])
        if isinstance(data, bytes):
            with suppress(UnusableImage):  # The survey of the dataset reports those.
                yield read_picture(data, config.max_pixels, config.value_range, config.channels)


def _some_of(picture: Values) -> Values:
    """`[pixels, bands]`, from all over it."""
    step = math.ceil(math.sqrt(picture.shape[0] * picture.shape[1] / _PIXELS_OF_EACH))
    return picture[::step, ::step].reshape(-1, picture.shape[2]).astype(np.float64)


def _span(values: Values) -> tuple[float, float]:
    values = values[np.abs(values) < _NO_DATA]
    if not values.size:
        return 0.0, 1.0
    low, high = np.quantile(values, [_OUTLIERS, 1 - _OUTLIERS], method="nearest").tolist()
    if low == high:  # A few stars on black.
        low, high = float(values.min()), float(values.max())
    return low, high if high > low else low + max(1, abs(low))
