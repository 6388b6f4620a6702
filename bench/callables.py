"""`mocofast.benchmark`, which times the user's own callables the way our kernels are timed."""

from collections.abc import Mapping
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from mocofast.base.errors import UsageError
from mocofast.bench.timing import Work, median_and_iqr, timed_in_turn


def benchmark(
    callables: Mapping[str, Work],
    *,
    rounds: int = 25,
    warm_up: int = 3,
    cold_cache: bool = True,
    check: bool = False,
    rtol: float | None = None,
    atol: float | None = None,
) -> list[dict[str, Any]]:
    """Time several named callables that take no arguments, and return one row for each.

    A row has `name`, the median time `ms`, its interquartile range `iqr_ms`, and the `speedup` over
    the first callable. Every round calls each callable once, so that a drift in the machine's speed
    affects all alike. With a GPU, the times come from events on its current stream.

    `cold_cache` flushes the processor's cache before each call. `check` first requires every
    callable's result to be close to the first callable's, by `torch.testing.assert_close`.
    """
    if not (
        isinstance(callables, Mapping) and callables and all(map(callable, callables.values()))
    ):
        raise UsageError('Give callables by name, such as {"mine": lambda: f(x)}.')
    if rounds < 2 or warm_up < 0:
        raise UsageError("A benchmark needs at least 2 rounds, and a warm_up of 0 or more.")
    if check:
        _require_agreement(callables, rtol, atol)
    for work in [*callables.values()] * warm_up:
        work()
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    seconds = timed_in_turn(list(callables.values()), rounds, device, cold_cache)
    times = [median_and_iqr(each) for each in seconds]
    return [
        {"name": name, "ms": ms, "iqr_ms": iqr_ms, "speedup": times[0][0] / ms if ms else None}
        for name, (ms, iqr_ms) in zip(callables, times, strict=True)
    ]


def _require_agreement(
    callables: Mapping[str, Work], rtol: float | None, atol: float | None
) -> None:
    if (rtol is None) != (atol is None):
        raise UsageError("Give both rtol and atol, or neither.")
    # The results are cloned, since the next callable may write to the same tensor.
    results = {
        name: tree_map_only(torch.Tensor, torch.clone, work()) for name, work in callables.items()
    }
    (first, wanted), *others = results.items()
    if all(leaf is None for leaf in tree_leaves(wanted)):
        raise UsageError(f"{first} returns nothing to check. Let each callable return its result.")
    for name, found in others:
        try:
            torch.testing.assert_close(found, wanted, rtol=rtol, atol=atol)
        except (AssertionError, TypeError) as error:
            raise UsageError(f"{name} disagrees with {first}.", *str(error).splitlines()) from None
