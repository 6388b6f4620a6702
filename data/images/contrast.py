"""Detecting images that have almost no contrast ("flat" ones) once converted to 8 bits.

This module also works out which `data.value_range` would restore their contrast.
"""

import math
from dataclasses import dataclass, field
from typing import NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from mocofast.data.config import Ranges, ValueRange
from mocofast.data.images.bands import Bands, Values, to_levels

_SAMPLED_VALUES = 1 << 18
_OUTLIERS = 0.001  # The share of values ignored at each end, such as hot and dead pixels.
_FLAT_LEVELS = 16  # A picture that spans fewer of the 256 levels than this is flat.
_FEWEST_BLANK = 10
_TOO_WIDE = 256 // _FLAT_LEVELS  # A range this many times too wide leaves a picture flat.


class _Limits(NamedTuple):
    """The thresholds at which a value range counts as ruining a picture's contrast.

    A picture is ruined if it spans fewer than `levels` of the 256 levels, or if the share of its
    values that lie outside the range is above `outside`.
    """

    levels: int
    outside: float
    margin: float  # How far outside the range a value must lie to count, as a share of the range.


# The limits are looser for a range that the user has set, since that may well be a window that
# clips most of a medical scan on purpose.
_BY_DEFAULT, _WHEN_SET = _Limits(64, 0.1, 0.1), _Limits(_FLAT_LEVELS, 0.9, 0)


class Contrast(NamedTuple):
    levels: ValueRange  # The lowest and the highest level of the 8-bit picture.
    # The span of the stored values, if they have more than 8 bits and are not all equal.
    values: ValueRange | None = None
    is_ruined: bool = False  # Whether the value range flattens or clips away the contrast.
    is_float: bool = False


def measure(pixels: NDArray[np.uint8], deep: Bands | None, value_range: Ranges | None) -> Contrast:
    """Measure an image's contrast, and judge whether the value range in use ruins it.

    `pixels` is the 8-bit picture. `deep` holds the stored values, if they have more than 8 bits.
    """
    levels = int(pixels.min()), int(pixels.max())
    if deep is None:
        return Contrast(levels)
    values = deep.sample(_SAMPLED_VALUES // deep.colors.shape[2])
    values = without_marks(values[~np.isnan(values)])
    if not values.size or values.min() == values.max():
        return Contrast(levels)
    span, is_float = span_of(values), deep.colors.dtype.kind == "f"
    # If each band has its own range, there is no single range to judge or to advise.
    if np.ndim(value_range or ()) > 1:
        return Contrast(levels, span, is_float=is_float)

    limits = _WHEN_SET if value_range else _BY_DEFAULT
    low, high = applied = cast(ValueRange, deep.applied_range(value_range))
    margin = limits.margin * (high - low)
    outside = np.mean((values < low - margin) | (values > high + margin))
    filled = np.ptp(to_levels(np.array(span), applied))
    is_ruined = filled < limits.levels or outside > limits.outside
    return Contrast(levels, span, bool(is_ruined), is_float)


def span_of(values: Values) -> ValueRange:
    """Return the lowest and the highest value, apart from a few outliers."""
    low, high = np.quantile(values, [_OUTLIERS, 1 - _OUTLIERS], method="nearest").tolist()
    if low == high:  # Nearly all values are equal, as with a few stars on black.
        return float(values.min()), float(values.max())
    return low, high


def without_marks(values: Values) -> Values:
    """Return the values without a minimum or maximum that lies far from all others, such as -9999.

    Such a value probably marks missing data. That is only a guess, so the result is used for advice
    to the user, and never changes a picture.
    """
    inner = values[(values.min() < values) & (values < values.max())] if values.size else values
    if not inner.size:
        return values
    reach = _TOO_WIDE * np.ptp(inner)
    kept: Values = values[(inner.min() - reach <= values) & (values <= inner.max() + reach)]
    return kept if kept.size < values.size and len(np.unique(inner)) > _FLAT_LEVELS else values


@dataclass
class _Group:
    """A running count of pictures, with the lowest and the highest value seen in any of them."""

    count: int = 0
    low: float = math.inf
    high: float = -math.inf

    def add(self, span: ValueRange) -> None:
        self.count += 1
        self.low, self.high = min(self.low, span[0]), max(self.high, span[1])


@dataclass
class _NumberKind(_Group):
    """A tally of either the float pictures or the integer pictures of more than 8 bits."""

    ruined: int = 0  # How many of them the value range ruins.
    example: str = ""  # The path of the first one.


@dataclass
class ContrastTally:
    """A summary of many images' contrast, from which the advice on `data.value_range` is made."""

    value_range: Ranges | None
    count: int = 0
    _deep: _Group = field(default_factory=_Group)
    _floats: _NumberKind = field(default_factory=_NumberKind)
    _integers: _NumberKind = field(default_factory=_NumberKind)
    _ruined: _Group = field(default_factory=_Group)
    _blank: _Group = field(default_factory=_Group)

    def add(self, contrast: Contrast, path: str) -> None:
        self.count += 1
        if contrast.values:
            self._deep.add(contrast.values)
            kind = self._floats if contrast.is_float else self._integers
            kind.add(contrast.values)
            kind.ruined += contrast.is_ruined
            kind.example = kind.example or path
        if contrast.values and contrast.is_ruined:
            self._ruined.add(contrast.values)
        elif contrast.levels[1] - contrast.levels[0] < _FLAT_LEVELS:
            self._blank.add(contrast.levels)

    def mixed_scales(self) -> str | None:
        """Return a message if float and integer files need very different ranges, else None."""
        floats, integers = kinds = self._floats, self._integers
        if not (floats.count and integers.count):
            return None
        # With no range set, floats and integers each get their default, which may suit both.
        if self.value_range is None and all(2 * kind.ruined <= kind.count for kind in kinds):
            return None
        narrower = min(kind.high - kind.low for kind in kinds)
        if _TOO_WIDE * narrower >= self._deep.high - self._deep.low:
            return None
        return (
            f"files of floats, such as {floats.example}, have values from {floats.low:g} to "
            f"{floats.high:g}, and files of integers, such as {integers.example}, from "
            f"{integers.low:g} to {integers.high:g}. Any one data.value_range would leave one kind "
            "nearly flat. Save all files on one scale."
        )

    def range_to_set(self) -> ValueRange | None:
        """Return the `data.value_range` to suggest, or None if no picture gives grounds for one.

        It spans the values of the pictures whose contrast the current range ruins. If there are
        none, it spans the values of all pictures of more than 8 bits.
        """
        group = self._ruined if self._ruined.count else self._deep
        return (group.low, group.high) if group.count else None

    def needs_a_range(self) -> bool:
        """Return whether the user must set `data.value_range`, or change it.

        That is so if the current range ruins the contrast of most pictures that are not blank, and
        if it is either unset or very different from the range that they need.
        """
        ruined = self._ruined
        if 2 * ruined.count <= self.count - self._blank.count:
            return False
        if self.value_range is None:
            return True
        low, high = cast(ValueRange, self.value_range)
        overlap = min(high, ruined.high) - max(low, ruined.low)
        return 2 * overlap < max(high, ruined.high) - min(low, ruined.low)

    def is_blank(self) -> bool:
        """Return whether most pictures are nearly one and the same grey, which no range can fix."""
        blank = self._blank
        is_most = blank.count >= _FEWEST_BLANK and 2 * blank.count > self.count
        return is_most and blank.high - blank.low < _FLAT_LEVELS

    def findings(self, noun: str) -> list[str]:
        """Return a message for each contrast problem found. `noun` is their word for the images."""
        if mixed := self.mixed_scales():  # No single range would help, so none is advised.
            return [mixed]
        found = []
        if ruined := self._ruined.count:
            wanted = as_option((self._ruined.low, self._ruined.high))
            if self.value_range is None:
                cause = "integers are taken to span their type, and floats 0 to 1"
            else:
                cause = f"the range is {as_option(cast(ValueRange, self.value_range))}"
            found.append(
                f"{ruined:,} of {self.count:,} {noun} come out nearly flat, since {cause}. "
                f"Set the values that become black and white: --data.value_range '{wanted}'."
            )
        if 2 * self._blank.count > self.count:
            found.append(
                f"{self._blank.count:,} of {self.count:,} {noun} are nearly flat, with values from "
                f"{self._blank.low} to {self._blank.high} of 255. Are they masks, or blank? "
                "Look at them with `mocofast data preview`."
            )
        return found


def as_option(value_range: ValueRange) -> str:
    """Format a range as a command-line value, such as `[0,4095]`.

    The numbers are written without exponents, because YAML would read those as text.
    """
    low, high = (
        np.format_float_positional(value if value % 1 == 0 else np.float32(value), trim="-")
        for value in map(float, value_range)
    )
    return f"[{low},{high}]"
