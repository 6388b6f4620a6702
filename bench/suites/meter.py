"""The `Meter`, with which the benchmark suites take and record each measurement.

It handles warm-up, cold caches, CUDA graph capture, peak memory and the roofline.
"""

import re
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, field
from itertools import accumulate
from pathlib import Path
from typing import Any, TypeVar, cast

import pytest
import torch
from torch import Tensor

from mocofast.bench.sweep import Sizes
from mocofast.bench.timing import (
    Work,
    as_graph,
    ceilings,
    copies_past_cache,
    flush_cache,
    median_and_iqr,
    seconds_per_call,
)
from mocofast.engine.metrics.json_lines import append_row
from mocofast.engine.runtime.plan import Runtime

Function = TypeVar("Function", bound=Callable[..., Any])
CONTENDERS = ("ours", "tuned", "eager", "paper")
_NEVER_A_GRAPH = ("paper", "eager")


def at_sizes(
    keys: str,
    gpu: Sequence[tuple[Any, ...]],
    cpu: Sequence[tuple[Any, ...]] = (),
    quick: Sequence[tuple[Any, ...]] = (),
) -> pytest.MarkDecorator:
    """Return a pytest mark that sets the sizes at which a benchmark runs, seen as `meter.sizes`.

    `keys` names the sizes, separated by spaces. Each tuple is one case, for a run on a GPU, on a
    CPU or with `--quick`. A sweep varies the first case. A key that a tuple gives no value for,
    such as `dtype`, is None unless it is swept.
    """

    def named(rows: Sequence[tuple[Any, ...]]) -> list[Sizes]:
        names = keys.split()
        return [dict.fromkeys(names) | dict(zip(names, row, strict=False)) for row in rows]

    return pytest.mark.sizes(
        gpu=named(gpu), cpu=named(cpu or gpu), quick=named(quick or cpu or gpu)
    )


@dataclass(frozen=True)
class Passes:
    """A callable that runs a forward pass, and then the backward pass with respect to `inputs`.

    Keeping `forward` separate lets a sweep also time the forward pass alone.
    """

    forward: Callable[[], Tensor | Sequence[Tensor]]
    inputs: Sequence[Tensor]
    output_grads: Sequence[Tensor] | None = None

    def __call__(self) -> object:
        return torch.autograd.grad(self.forward(), self.inputs, self.output_grads)


@dataclass(frozen=True)
class Case:
    """The description of one benchmark case, which all its contenders share.

    `min_bytes` and `flops` are the least memory traffic and arithmetic that any implementation
    needs. They give the roofline.
    """

    component: str
    name: str
    min_bytes: float = 0
    flops: float = 0
    images: int = 0  # The images processed in one call, or 0 if images per second make no sense.
    # What distinguishes this case from the component's others, besides its sizes.
    variant: str = ""


@dataclass
class Meter:
    """A fixture that times a benchmark's work, and appends the result to the measurements file."""

    benchmark: Any  # pytest-benchmark's fixture
    runtime: Runtime
    # The file of results. Each is appended at once, so a run that is cut short keeps it.
    measurements: Path
    quick: bool
    strict: bool  # Whether falling back from the device's fastest path counts as a failure.
    sizes: Sizes
    swept: Sizes  # The part of `sizes` that the user set with `--sweep`.
    _compiler_skipped: bool = field(default=False, init=False)

    def __post_init__(self) -> None:
        self.device, self.dtype = self.runtime.device, self.runtime.dtype
        self.on_gpu = self.device.type == "cuda"

    def size(self, gpu: int, cpu: int, quick: int) -> int:
        """Return `quick` in a `--quick` run, or else `gpu` or `cpu`, according to the device."""
        if self.quick:
            return quick
        return gpu if self.on_gpu else cpu

    def compile(self, function: Function, mode: str = "default") -> Function:
        """Return `function` under `torch.compile`, or unchanged in a quick run."""
        if self.quick:
            self._compiler_skipped = True
            return function
        return cast(Function, torch.compile(function, dynamic=False, mode=mode))

    def kernel(self, case: Case, contender: str, build: Callable[[], Work]) -> None:
        """Time one contender's kernel with a cold cache, and record its time and memory use.

        Each call of `build` must create fresh inputs and return the work to time on them. On a GPU,
        the work is replayed as a CUDA graph, except for the "paper" and "eager" baselines.
        """
        works = [build() for _ in range(copies_past_cache(case.min_bytes, self.device))]
        forwards = [work.forward for work in works if self.swept and isinstance(work, Passes)]
        each_in_turn(works)()
        facts = self.memory(works[0]) or {"extra_mb": _extra_bytes_on_cpu(works[0]) / 1e6}
        of_forward: list[float] = []
        of_flush: list[float] = []

        def flush() -> None:
            if not self.on_gpu:  # On a GPU, cycling through the inputs keeps the cache cold.
                of_flush.append(seconds_per_call(lambda: flush_cache(self.device), 1, warm_up=0))

        def before_a_round() -> None:
            if forwards:
                flush()
                of_forward.append(seconds_per_call(forward, 1, warm_up=0) / len(works))
            flush()

        with ExitStack() as graphs:
            both = graphs.enter_context(self.graph_unless_eager(contender, each_in_turn(works)))
            if forwards:
                graph = self.graph_unless_eager(contender, each_in_turn(forwards))
                forward = graphs.enter_context(graph)
            seconds = self.rounds(case, both, len(works), before_a_round)
        if forwards:
            of_forward = of_forward[-len(seconds) :]  # Drop the warm-up rounds.
            rest = [whole - first for whole, first in zip(seconds, of_forward, strict=True)]
            facts["forward_ms"] = median_and_iqr(of_forward)[0]
            facts["backward_ms"] = max(0, median_and_iqr(rest)[0])
        if of_flush and not case.flops:  # The flush's time shows how fast the memory was.
            facts["flush_ms"] = median_and_iqr(of_flush)[0]
        self.record(case, contender, seconds, **facts)

    def graph_unless_eager(self, contender: str, work: Work) -> AbstractContextManager[Work]:
        is_eager = contender.startswith(_NEVER_A_GRAPH)
        return nullcontext(work) if is_eager else as_graph(work, self.device)

    def memory(self, work: Work) -> dict[str, float]:
        """Run `work` once, and return its peak GPU memory in MB. On a CPU, return an empty dict.

        `peak_mb` is the total, and `extra_mb` is the part above what was allocated before the call.
        """
        if not self.on_gpu:
            return {}
        held = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        work()
        peak = torch.cuda.max_memory_allocated()
        return {"peak_mb": peak / 1e6, "extra_mb": (peak - held) / 1e6}

    def time(self, case: Case, contender: str, work: Work, calls: int = 1, **facts: Any) -> None:
        """Time `work` over several rounds, and record the time per call with the extra `facts`.

        Each round runs `work` once. `calls` is how many calls of the measured operation that makes.
        """
        self.record(case, contender, self.rounds(case, work, calls), **facts)

    def rounds(self, case: Case, work: Work, calls: int, before: Work | None = None) -> list[float]:
        """Run `work` once per round, and return each round's seconds divided by `calls`.

        `before` runs before each round, and is not timed.
        """
        rounds = self.size(gpu=9 if case.images else 25, cpu=9, quick=3)
        self.benchmark.pedantic(work, setup=before, rounds=rounds, warmup_rounds=self.size(2, 1, 1))
        return [seconds / calls for seconds in self.benchmark.stats.stats.data]

    def record(self, case: Case, contender: str, seconds: list[float], **facts: Any) -> None:
        """Append one measurement to the results file: its median time, its spread and the `facts`.

        `seconds` holds the time of one call in each round.
        """
        ms, iqr_ms = median_and_iqr(seconds)
        if case.min_bytes:
            bandwidth, flops = ceilings(self.device, self.dtype)
            facts["roofline_ms"] = 1000 * max(case.min_bytes / bandwidth, case.flops / flops)
            facts["gb_per_s"] = case.min_bytes / ms / 1e6
        swept = (f"{key}={value}" for key, value in self.swept.items())
        unnamed = [each for each in swept if not re.search(rf"\b{each}\b", case.name)]
        measurement = {
            "component": case.component,
            "name": ", ".join([case.name, *unnamed]),
            "contender": f"{contender}, not compiled" if self._compiler_skipped else contender,
            "images": case.images,
            "ms": ms,
            "iqr_ms": iqr_ms,
            "seconds": seconds,
            "kernels": self.runtime.describe()["kernels"],
            **({"sweep": self.swept, "variant": case.variant} if self.swept else {}),
            **facts,
        }
        append_row(self.measurements, measurement)


def each_in_turn(works: Sequence[Work]) -> Work:
    def run() -> None:
        for work in works:
            work()

    return run


def _extra_bytes_on_cpu(work: Work) -> int:
    """Run `work` once, and return the peak extra bytes taken from torch's CPU allocator."""
    with torch.autograd.profiler.profile(profile_memory=True) as recording:
        work()
    assert recording.kineto_results is not None
    events = sorted(recording.kineto_results.events(), key=lambda event: event.start_ns())
    return max(accumulate((e.nbytes() for e in events if e.name() == "[memory]"), initial=0))
