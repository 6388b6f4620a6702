"""Measuring each channel's value range, mean and standard deviation, for images that are not RGB.

A channel is also called a band. The statistics always come from the same sample of the files.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import numpy as np

from mocofast.base.errors import UsageError
from mocofast.data.config import DataConfig, ValueRange
from mocofast.data.decode import Picture, picture_of, read_gaps
from mocofast.data.images.bands import Values, step_for, to_levels
from mocofast.data.images.contrast import ContrastTally, as_option, measure, span_of, without_marks
from mocofast.data.images.errors import UnusableImage
from mocofast.data.sampling.order import random_order
from mocofast.data.source import Source

_FILES, _PIXELS_OF_EACH = 128, 4096
_FEW_LEVELS = 4  # A band is flattened if most pixels fall within this many of the 256 levels.
_LEAST_STD = 0.01


def with_measured_range(source: Source, config: DataConfig) -> DataConfig:
    """Return the config with `value_range` set to the range measured for each channel.

    Raise UsageError if mapping that range to 8 bits would leave the images with almost no contrast.
    """
    config, fault = measure_range(source, config)
    if fault:
        raise UsageError(f"In {source.location}, {fault}")
    return config


def measure_range(source: Source, config: DataConfig) -> tuple[DataConfig, str | None]:
    """Return the config with each channel's measured `value_range`, and any problem with it.

    The problem is a message for the user, or None. The config is returned unchanged if it already
    has a range, or if the images are RGB or have only 8 bits.
    """
    if config.channels == 3 or config.value_range:
        return config, None
    samples, contrasts = [], []
    for sample, _, picture in _pictures(source, config):
        if picture.deep:
            # A colour image that is converted to grey gets one range for all three bands.
            samples.append(picture.deep.sample(_PIXELS_OF_EACH).reshape(-1, config.channels))
            contrasts.append((measure(picture.pixels, picture.deep, None), source.path(sample)))
    if not samples:
        return config, None
    bands = _by_band(samples)
    ranges = tuple(map(_range_of, bands))
    tally = ContrastTally(ranges)
    for contrast, path in contrasts:
        tally.add(contrast, path)
    return replace(config, value_range=ranges), tally.mixed_scales() or _flattening(bands, ranges)


def mean_and_std(source: Source, config: DataConfig) -> tuple[tuple[float, ...], ...]:
    """Return the per-channel means and standard deviations of a sample of the images.

    They are measured after `value_range` has been applied, on a scale of 0 to 1. Pixels that a file
    marks as having no data are left out.
    """
    samples = [np.full((1, config.channels), np.nan)]
    for _, data, picture in _pictures(source, config):
        step = step_for(_PIXELS_OF_EACH, picture.pixels)
        values = picture.pixels[::step, ::step] / 255
        if (
            gaps := read_gaps(data, config.max_pixels, config.channels, config.first_channel)
        ) is not None:
            values[gaps[::step, ::step]] = np.nan
        samples.append(values.reshape(-1, config.channels))
    bands = [band if band.size else np.zeros(1) for band in _by_band(samples)]
    statistics = [band.mean() for band in bands], [max(band.std(), _LEAST_STD) for band in bands]
    return tuple(tuple(np.round(each, 4).tolist()) for each in statistics)


def _by_band(samples: list[Values]) -> list[Values]:
    """Pool `[pixels, bands]` arrays into one array of values for each band, dropping NaNs."""
    return [band[~np.isnan(band)] for band in np.concatenate(samples).T]


def _pictures(source: Source, config: DataConfig) -> Iterator[tuple[int, bytes, Picture]]:
    """Yield the number, bytes and decoded image of each usable file in a fixed sample."""
    samples = random_order(np.arange(min(_FILES, len(source))), len(source), seed=0, epoch=0)
    for sample in samples.tolist():
        (data,) = source.wait_for([sample])
        if isinstance(data, bytes):
            with suppress(UnusableImage):  # `check_dataset` reports unusable files.
                picture = picture_of(data, config)
                yield sample, data, picture


def _range_of(band: Values) -> ValueRange:
    low, high = span_of(band) if band.size else (0.0, 1.0)
    return low, high if high > low else low + max(1, abs(low))


def _is_flattened(band: Values, value_range: ValueRange) -> bool:
    """Return whether mapping `value_range` to 8 bits would remove most of the band's contrast.

    That is so if most pixels fall within a few adjacent levels, although their stored values
    differ. The commonest value is not counted, since a uniform background has no detail to lose.
    """
    values, counts = np.unique(band, return_counts=True)
    if not values.size:
        return False
    counts[counts.argmax()] = 0
    levels = to_levels(values, value_range)
    in_windows = np.convolve(np.bincount(levels, counts, 256), np.ones(_FEW_LEVELS), "valid")
    first = int(in_windows.argmax())
    merged = np.count_nonzero((first <= levels) & (levels < first + _FEW_LEVELS))
    return bool(2 * in_windows[first] > counts.sum() and merged > 2 * _FEW_LEVELS)


def _flattening(bands: list[Values], ranges: tuple[ValueRange, ...]) -> str | None:
    """Return a message that names the first band whose contrast its range would remove, or None.

    The message also advises the user what to do about it.
    """
    flattened = list(map(_is_flattened, bands, ranges))
    if not any(flattened):
        return None
    number = flattened.index(True)
    low, high = ranges[number]
    fault = (
        f"the values of band {number + 1} span {low:g} to {high:g}, and that range leaves most of "
        f"its pixels within {_FEW_LEVELS} of 256 levels."
    )
    unmarked = list(map(without_marks, bands))
    narrower = tuple(map(_range_of, unmarked))
    if not any(map(_is_flattened, unmarked, narrower)):
        return (
            f"{fault} One value lies far from all others. If it marks gaps, state it as the "
            f"files' nodata value, or leave it out with {_as_flag(narrower)}."
        )
    return (
        f"{fault} If the files are on different scales, save them on one. If a few bright spots "
        "do not matter, set a narrower data.value_range. If most pixels are only background, "
        f"accept the range with {_as_flag(ranges)}."
    )


def _as_flag(ranges: tuple[ValueRange, ...]) -> str:
    return f"--data.value_range '[{','.join(map(as_option, ranges))}]'"
