"""The `--sweep KEY=A,B` option, which runs the benchmarks at sizes that the user chooses.

This module does not import torch.
"""

from collections.abc import Iterable, Mapping
from itertools import product
from typing import Any

from mocofast.base.errors import UsageError

Sizes = dict[str, Any]  # The sizes of one benchmark case, such as {"N": 256, "K": 65536}.
Sweep = dict[str, list[Any]]  # The values to try for each swept key.

KEYS = {
    "N": "images, or queries",
    "K": "negatives",
    "C": "channels, or a query's length",
    "H": "the side of an image or a map",
    "params": "parameters",
    "stage": "a ResNet-50's stage",
    "dtype": "precision",
}
_PRECISIONS = {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32"}
_CHOICES = {"dtype": (*_PRECISIONS.values(), *_PRECISIONS), "stage": ("1", "2", "3", "4")}


def parse_sweep(words: Iterable[str]) -> Sweep:
    sweep: Sweep = {}
    for word in words:
        key, _, listed = word.partition("=")
        if key not in KEYS:
            raise UsageError(
                f"--sweep {word} names no size. Write KEY=A,B with one of: {', '.join(KEYS)}."
            )
        values = [_value(key, text.strip()) for text in listed.split(",")]
        sweep[key] = list(dict.fromkeys([*sweep.get(key, ()), *values]))
    return sweep


def _value(key: str, text: str) -> int | str:
    if key in _CHOICES and text not in _CHOICES[key]:
        raise UsageError(f"--sweep {key} has {text!r}. Choose from: {', '.join(_CHOICES[key])}.")
    if key == "dtype":
        return text
    if not (text.isdecimal() and int(text)):
        raise UsageError(f"--sweep {key} has {text!r}. Give whole numbers above 0, such as 64,256.")
    return int(text)


def precision_of(sizes: Sizes) -> str:
    """Return the `dtype` in `sizes` as a value of `train.precision`, such as "bf16" or "auto"."""
    dtype = sizes.get("dtype") or "auto"
    return _PRECISIONS.get(dtype, dtype)


def swept(first_default: Mapping[str, Any], sweep: Sweep) -> list[Sizes]:
    """Return a benchmark's sizes for every combination of the swept values.

    Sizes that are not swept come from `first_default`, the benchmark's first default case. If that
    lacks one of the swept keys, the list is empty.
    """
    if not sweep.keys() <= first_default.keys():
        return []
    return [
        {**first_default, **dict(zip(sweep, values, strict=True))}
        for values in product(*sweep.values())
    ]
