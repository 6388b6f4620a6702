"""Finding the slowest rank of a distributed job, which the other ranks have to wait for.

Step times cannot show it, because a step's collectives make all ranks take equally long.
"""

import socket
from statistics import median
from typing import Any

import torch

from mocofast.bench.timing import seconds_per_call
from mocofast.engine.runtime.plan import Runtime

_CLEARLY = 1.5
_PARTS = {"loader_ms": "loader", "products_ms": "matrix products"}


def compare_ranks(runtime: Runtime, loader_seconds: float) -> dict[str, Any]:
    """Return each rank's loader time and matrix-product time, and name the slowest rank.

    Both are timed with no collectives, so that no rank waits for another.
    """
    ranks, side = runtime.ranks, 4096 if runtime.device.type == "cuda" else 384
    matrix = torch.randn(side, side, device=runtime.device)
    products = min(seconds_per_call(lambda: matrix @ matrix, calls=20) for _ in range(3))
    own: dict[str, Any] = {"rank": ranks.rank, "host": socket.gethostname()}
    rows = ranks.gather_objects(
        own | {"loader_ms": 1000 * loader_seconds, "products_ms": 1000 * products}
    )

    def against_the_rest(row: dict[str, Any], part: str) -> float:
        return float(row[part] / median(other[part] for other in rows if other is not row))

    times, rank, part = max(
        (against_the_rest(row, part), rank, part)
        for rank, row in enumerate(rows)
        for part in _PARTS
    )
    finding = (
        f"Rank {rank}, on {rows[rank]['host']}, is the slowest: {times:.1f}x the others' time for "
        f"its {_PARTS[part]}."
    )
    if times < _CLEARLY:
        finding += " That may be chance."
    return {"ranks": rows, "slowest_rank": rank, "slowest_rank_finding": finding}
