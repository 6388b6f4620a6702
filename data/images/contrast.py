"""Whether pictures come out nearly flat, and which `data.value_range` would show them."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from mocofast.data.config import Ranges, ValueRange
from mocofast.data.images.bands import Bands, to_levels

_SAMPLED_VALUES = 1 << 18
_OUTLIERS = 0.001  # At each end: hot and dead pixels.
_FLAT_LEVELS = 16  # Of 256.
_FEWEST_BLANK = 10


class _Limits(NamedTuple):
    """A range ruins a picture that fills fewer levels, or that has a larger share outside it."""

    levels: int
    outside: float
    margin: float  # How far outside counts, as a share of the range.


# A range that the user has set may well be a window that clips most of a scan.
_BY_DEFAULT, _WHEN_SET = _Limits(64, 0.1, 0.1), _Limits(_FLAT_LEVELS, 0.9, 0)


class Contrast(NamedTuple):
    levels: ValueRange  # The darkest and the brightest of the 8-bit picture.
    values: ValueRange | None = None  # What a deep picture's stored values span, if they differ.
    is_ruined: bool = False  # The range makes a flat picture of them.


def measure(pixels: NDArray[np.uint8], deep: Bands | None, value_range: Ranges | None) -> Contrast:
    levels = int(pixels.min()), int(pixels.max())
    if deep is None or np.ndim(value_range or ()) > 1:  # Bands with ranges of their own differ.
        return Contrast(levels)
    step = math.ceil(math.sqrt(deep.colors.size / _SAMPLED_VALUES))
    values = deep.colors[::step, ::step].astype(np.float64)
    values = values[np.isfinite(values)]
    if not values.size or values.min() == values.max():
        return Contrast(levels)
    span = np.quantile(values, [_OUTLIERS, 1 - _OUTLIERS], method="nearest")
    if span[0] == span[1]:  # A few stars on black.
        span = np.array([values.min(), values.max()])

    limits = _WHEN_SET if value_range else _BY_DEFAULT
    low, high = applied = cast(ValueRange, deep.applied_range(value_range))
    margin = limits.margin * (high - low)
    outside = np.mean((values < low - margin) | (values > high + margin))
    is_ruined = np.ptp(to_levels(span, applied)) < limits.levels or outside > limits.outside
    return Contrast(levels, (float(span[0]), float(span[1])), bool(is_ruined))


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
class ContrastTally:
    value_range: Ranges | None
    count: int = 0
    _deep: _Group = field(default_factory=_Group)
    _ruined: _Group = field(default_factory=_Group)
    _blank: _Group = field(default_factory=_Group)

    def add(self, contrast: Contrast) -> None:
        self.count += 1
        if contrast.values:
            self._deep.add(contrast.values)
        if contrast.values and contrast.is_ruined:
            self._ruined.add(contrast.values)
        elif contrast.levels[1] - contrast.levels[0] < _FLAT_LEVELS:
            self._blank.add(contrast.levels)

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
        found = []
        if ruined := self._ruined.count:
            wanted = _as_option((self._ruined.low, self._ruined.high))
            if self.value_range is None:
                cause = "integers are taken to span their type, and floats 0 to 1"
            else:
                cause = f"the range is {_as_option(cast(ValueRange, self.value_range))}"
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


def _as_option(value_range: ValueRange) -> str:
    """With no exponent, which YAML would read as text."""
    low, high = (
        np.format_float_positional(value if value % 1 == 0 else np.float32(value), trim="-")
        for value in map(float, value_range)
    )
    return f"[{low},{high}]"
