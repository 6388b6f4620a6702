"""Config fields that carry their own help text and limits."""

import math
from dataclasses import field, fields
from typing import Any, ClassVar, Literal, TypeVar, get_args, get_origin

from mocofast.base.errors import UsageError

T = TypeVar("T")

_NUMBERS = int, float, int | float, int | None, float | None, int | float | None


def option(
    default: T, help: str, *, low: float = -math.inf, high: float = math.inf, recipe: bool = True
) -> T:
    """Declare a config key: a dataclass field with a default, a help text and numeric limits.

    `recipe` marks a key that changes the mathematics of training, so a resume must keep its value.
    """
    metadata = {"help": help, "low": low, "high": high, "recipe": recipe}
    return field(default=default, metadata=metadata)


class Section:
    """The base class of the dataclasses that each hold one config section, such as `train.*`.

    It checks each value against the choices and limits of its field.
    """

    section: ClassVar[str]
    __dataclass_fields__: ClassVar[dict[str, Any]]

    def __post_init__(self) -> None:
        for spec in fields(self):
            key, value = f"{self.section}.{spec.name}", getattr(self, spec.name)
            if value is None and spec.default is not None:
                raise UsageError(f"{key} has no value. Give it one, or leave the key out.")
            if get_origin(spec.type) is Literal and value not in get_args(spec.type):
                choices = ", ".join(get_args(spec.type))
                raise UsageError(f"{key} is {value!r}. Choose one of: {choices}.")
            if isinstance(value, str) and spec.type in _NUMBERS:
                raise UsageError(f"{key} is the text {value!r}. Give a number, such as 0.001.")
            low, high = spec.metadata["low"], spec.metadata["high"]
            for number in value if isinstance(value, tuple) else (value,):
                is_number = isinstance(number, int | float)
                if is_number and not (math.isfinite(number) and low <= number <= high):
                    limit = f"between {low} and {high}" if high < math.inf else f"at least {low}"
                    raise UsageError(f"{key} is {value}. Use a finite number, {limit}.")
