"""One measurement: warm-up, rotated inputs, a graph where it belongs, memory and roofline."""

import statistics
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar, cast

import torch

from mocofast.bench.timing import Work, as_graph, ceilings, copies_past_cache
from mocofast.engine.metrics.json_lines import append_row
from mocofast.engine.runtime.plan import Runtime

Function = TypeVar("Function", bound=Callable[..., Any])
CONTENDERS = ("ours", "tuned", "paper")
_NEVER_A_GRAPH = ("paper", "eager")


@dataclass(frozen=True)
class Case:
    """`min_bytes` and `flops` are the least that any implementation needs, for the roofline."""

    component: str
    name: str
    min_bytes: float = 0
    flops: float = 0
    images: int = 0


@dataclass
class Meter:
    benchmark: Any  # pytest-benchmark's fixture
    runtime: Runtime
    measurements: Path  # Each one is appended at once, so a run that is cut short keeps it.
    quick: bool
    strict: bool  # Whether a slower path than the device's best is a failure.
    _compiler_skipped: bool = field(default=False, init=False)

    def __post_init__(self) -> None:
        self.device, self.dtype = self.runtime.device, self.runtime.dtype
        self.on_gpu = self.device.type == "cuda"

    def size(self, gpu: int, cpu: int, quick: int) -> int:
        if self.quick:
            return quick
        return gpu if self.on_gpu else cpu

    def compile(self, function: Function, mode: str = "default") -> Function:
        if self.quick:
            self._compiler_skipped = True
            return function
        return cast(Function, torch.compile(function, dynamic=False, mode=mode))

    def kernel(self, case: Case, contender: str, build: Callable[[], Work]) -> None:
        """`build` makes fresh inputs. All but the paper's code are timed as a CUDA graph."""
        works = [build() for _ in range(copies_past_cache(case.min_bytes, self.device))]

        def each_in_turn() -> None:
            for work in works:
                work()

        each_in_turn()
        memory = self.memory(works[0])
        with self.graph_unless_eager(contender, each_in_turn) as timed:
            self.time(case, contender, timed, calls=len(works), **memory)

    def graph_unless_eager(self, contender: str, work: Work) -> AbstractContextManager[Work]:
        return nullcontext(work) if contender in _NEVER_A_GRAPH else as_graph(work, self.device)

    def memory(self, work: Work) -> dict[str, float]:
        """The peak during one call, in all and above what was held before."""
        if not self.on_gpu:
            return {}
        held = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        work()
        peak = torch.cuda.max_memory_allocated()
        return {"peak_mb": peak / 1e6, "extra_mb": (peak - held) / 1e6}

    def time(self, case: Case, contender: str, work: Work, calls: int = 1, **facts: Any) -> None:
        """One round runs `work` once, which makes `calls` calls."""
        if self.on_gpu and case.min_bytes:
            bandwidth, flops = ceilings(self.device, self.dtype)
            facts["roofline_ms"] = 1000 * max(case.min_bytes / bandwidth, case.flops / flops)
        rounds = self.size(gpu=9 if case.images else 25, cpu=9, quick=3)
        self.benchmark.pedantic(work, rounds=rounds, warmup_rounds=self.size(2, 1, 1))
        self.record(case, contender, [s / calls for s in self.benchmark.stats.stats.data], **facts)

    def record(self, case: Case, contender: str, seconds: list[float], **facts: Any) -> None:
        """`seconds` has the time of one call in each round."""
        first_quartile, median, third_quartile = statistics.quantiles(seconds, method="inclusive")
        measurement = {
            "component": case.component,
            "name": case.name,
            "contender": f"{contender}, not compiled" if self._compiler_skipped else contender,
            "images": case.images,
            "ms": 1000 * median,
            "iqr_ms": 1000 * (third_quartile - first_quartile),
            "kernels": self.runtime.describe()["kernels"],
            **facts,
        }
        append_row(self.measurements, measurement)
