"""Whether pictures come out nearly flat, and which `data.value_range` would show them."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from mocofast.data.config import Ranges, ValueRange
from mocofast.data.images.bands import Bands, Values, to_levels

_SAMPLED_VALUES = 1 << 18
_OUTLIERS = 0.001  # At each end: hot and dead pixels.
_FLAT_LEVELS = 16  # Of 256.
_FEWEST_BLANK = 10
_TOO_WIDE = 256 // _FLAT_LEVELS  # A range that is so many times too wide leaves a picture flat.


class _Limits(NamedTuple):
    """A range ruins a picture that fills fewer levels, or that has a larger share outside it."""

    levels: int
    outside: float
    margin: float  # How far outside counts, as a share of the range.


# A range that the user has set may well be a window that clips most of a scan.
_BY_DEFAULT, _WHEN_SET = _Limits(64, 0.1, 0.1), _Limits(_FLAT_LEVELS, 0.9, 0)


class Contrast(NamedTuple):
    levels: ValueRange  # The darkest and the brightest of the 8-bit picture.
    values: ValueRange | None = None  # The span of a deep picture's values, unless all are equal.
    is_ruined: bool = False  # The range makes a flat picture of them.
    is_float: bool = False


def measure(pixels: NDArray[np.uint8], deep: Bands | None, value_range: Ranges | None) -> Contrast:
    levels = int(pixels.min()), int(pixels.max())
    if deep is None:
        return Contrast(levels)
    values = deep.sample(_SAMPLED_VALUES // deep.colors.shape[2])
    values = without_marks(values[~np.isnan(values)])
    if not values.size or values.min() == values.max():
        return Contrast(levels)
    span, is_float = span_of(values), deep.colors.dtype.kind == "f"
    if np.ndim(value_range or ()) > 1:  # Bands with ranges of their own have no common one to set.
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
    if low == high:  # A few stars on black.
        return float(values.min()), float(values.max())
    return low, high


def without_marks(values: Values) -> Values:
    """Leave out a lowest or highest value that lies far from all others, such as -9999.

    It probably marks gaps. That is a guess, so it only serves advice, and never changes a picture.
    """
    inner = values[(values.min() < values) & (values < values.max())] if values.size else values
    if not inner.size:
        return values
    reach = _TOO_WIDE * np.ptp(inner)
    kept: Values = values[(inner.min() - reach <= values) & (values <= inner.max() + reach)]
    return kept if kept.size < values.size and len(np.unique(inner)) > _FLAT_LEVELS else values


@dataclass
class _Group:
    """Some pictures, and the span of their values."""

    count: int = 0
    low: float = math.inf
    high: float = -math.inf

    def add(self, span: ValueRange) -> None:
        self.count += 1
        self.low, self.high = min(self.low, span[0]), max(self.high, span[1])


@dataclass
class _NumberKind(_Group):
    """The deep pictures of floats, or those of integers."""

    ruined: int = 0
    example: str = ""


@dataclass
class ContrastTally:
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
        """Say so if files of floats and files of integers need ranges that are far apart."""
        floats, integers = kinds = self._floats, self._integers
        if not (floats.count and integers.count):
            return None
        # With no range, each kind spans its own type, which may suit both.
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
        """What the ruined pictures' values span, or else the deep ones'."""
        group = self._ruined if self._ruined.count else self._deep
        return (group.low, group.high) if group.count else None

    def needs_a_range(self) -> bool:
        """Most pictures are ruined, and a range much unlike the given one would mend them."""
        ruined = self._ruined
        if 2 * ruined.count <= self.count - self._blank.count:
            return False
        if self.value_range is None:
            return True
        low, high = cast(ValueRange, self.value_range)
        overlap = min(high, ruined.high) - max(low, ruined.low)
        return 2 * overlap < max(high, ruined.high) - min(low, ruined.low)

    def is_blank(self) -> bool:
        """Most pictures are nearly the same grey, which no range would change."""
        blank = self._blank
        is_most = blank.count >= _FEWEST_BLANK and 2 * blank.count > self.count
        return is_most and blank.high - blank.low < _FLAT_LEVELS

    def findings(self, noun: str) -> list[str]:
        if mixed := self.mixed_scales():  # No range would be good advice.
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
    """Write a range for the command line. It has no exponent, which YAML would read as text."""
    low, high = (
        np.format_float_positional(value if value % 1 == 0 else np.float32(value), trim="-")
        for value in map(float, value_range)
    )
    return f"[{low},{high}]"
