"""One measurement: warm-up, rotated inputs, a graph where it belongs, memory and roofline."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, TypeVar, cast

import torch

from mocofast.bench.timing import Work, as_graph, ceilings, copies_past_cache
from mocofast.engine.runtime import Runtime

Function = TypeVar("Function", bound=Callable[..., Any])
CONTENDERS = ("ours", "tuned", "paper")


@dataclass(frozen=True)
class Case:
    """`min_bytes` and `flops` are the least that any implementation needs, for the roofline."""

    component: str
    name: str
    min_bytes: float = 0
    flops: float = 0
    images: int = 0


class Meter:
    def __init__(self, benchmark: Any, runtime: Runtime, quick: bool) -> None:
        self._benchmark, self.runtime, self.quick = benchmark, runtime, quick
        self.device, self.dtype = runtime.device, runtime.dtype
        self.on_gpu = self.device.type == "cuda"
        self._compiler_skipped = False

    def size(self, gpu: int, cpu: int, quick: int) -> int:
        return quick if self.quick else gpu if self.on_gpu else cpu

    def compile(self, function: Function) -> Function:
        self._compiler_skipped = self.quick
        return function if self.quick else cast(Function, torch.compile(function, dynamic=False))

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
        return nullcontext(work) if contender == "paper" else as_graph(work, self.device)

    def memory(self, work: Work) -> dict[str, float]:
        """The peak during one call, in all and above what was held before."""
        if not self.on_gpu:
            return {}
        held = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        work()
        peak = torch.cuda.max_memory_allocated()
        return {"peak_mb": peak / 1e6, "extra_mb": (peak - held) / 1e6}

    def time(self, case: Case, contender: str, work: Work, calls: int = 1, **facts: float) -> None:
        """One round runs `work` once, which makes `calls` calls."""
        if self.on_gpu and case.min_bytes:
            bandwidth, flops = ceilings(self.device, self.dtype)
            facts["roofline_ms"] = 1000 * max(case.min_bytes / bandwidth, case.flops / flops)
        self._benchmark.extra_info.update(
            component=case.component,
            name=case.name,
            contender=f"{contender}, not compiled" if self._compiler_skipped else contender,
            calls=calls,
            images=case.images,
            **facts,
        )
        rounds = self.size(gpu=9 if case.images else 25, cpu=5, quick=3)
        self._benchmark.pedantic(work, rounds=rounds, warmup_rounds=self.size(2, 1, 1))
