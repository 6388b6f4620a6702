"""The pytest options, hooks and fixtures of the benchmark suites, the `bench_*.py` files.

`mocofast bench` runs those suites under pytest-benchmark.
"""

import gc
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from typing import Any

import pytest
import torch

from mocofast.base.console import announce
from mocofast.bench.suites.meter import Meter
from mocofast.bench.sweep import Sizes, parse_sweep, precision_of, swept
from mocofast.data.index.cache import open_index
from mocofast.data.index.index import Index
from mocofast.data.tools.synthetic import write_patterns
from mocofast.engine.config import Config
from mocofast.engine.distributed.ranks import join_ranks
from mocofast.engine.runtime.plan import Runtime
from mocofast.engine.training.startup_check import checked_runtime
from mocofast.kernels.dispatch import INTERPRETED

_REVISITED, _VISITS = ("bench_kernels", "bench_fold", "bench_shuffle"), 5


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--quick", action="store_true", help="small shapes, and no torch.compile")
    parser.addoption("--images", default="", help="a dataset for the loaders")
    parser.addoption("--measurements", type=Path, help="a file that gets one line per measurement")
    parser.addoption("--no-fallback", action="store_true", help="fail if a fast path is unusable")
    parser.addoption("--sweep", action="append", default=[], help="KEY=A,B")


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    """Parametrise each benchmark by its sizes, and by its visits, which are repeated timings."""
    option, mark = metafunc.config.getoption, metafunc.definition.get_closest_marker("sizes")
    setting = "quick" if option("--quick") else "gpu" if torch.cuda.is_available() else "cpu"
    cases: list[Sizes] = mark.kwargs[setting] if mark else [{}]
    if sweep := parse_sweep(option("--sweep")):
        cases = swept(cases[0], sweep) or [{}]
    names = ["-".join(f"{key}{value}" for key, value in c.items() if value) for c in cases]
    metafunc.parametrize("sizes", cases, ids=names)
    # A CPU's speed drifts for seconds at a time, which the spread of one timing would not show. So
    # on a CPU, some suites are timed several times.
    is_revisited = (
        metafunc.function.__module__.endswith(_REVISITED) and not torch.cuda.is_available()
    )
    metafunc.parametrize("visit", range(_VISITS if is_revisited else 1))


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Function]) -> None:
    """Drop the benchmarks that should not run, and put repeated timings after all first ones.

    A sweep drops the benchmarks that lack a swept size. Only our own code is timed repeatedly, so
    the baselines' repeats are dropped too.
    """

    def is_wanted(params: dict[str, Any]) -> bool:
        is_ours = params.get("contender", "ours") == "ours"
        return (is_ours or not params["visit"]) and bool(params["sizes"] or not sweep)

    sweep = config.getoption("--sweep")
    wanted = (item for item in items if is_wanted(item.callspec.params))
    items[:] = sorted(wanted, key=lambda item: str(item.callspec.params["visit"]))


@pytest.fixture(scope="session")
def runtime_in(request: pytest.FixtureRequest) -> Iterator[Callable[[str], Runtime]]:
    """Yield a function that returns the `Runtime` for a precision, with its kernels checked."""
    if INTERPRETED:
        pytest.exit("TRITON_INTERPRET is set, and the interpreter's speed means nothing.")

    @cache
    def checked(precision: str) -> Runtime:
        # The kernels are checked at 32 images per rank, as on each of the paper's eight GPUs.
        keys: dict[str, Any] = {"train.batch_size": 32 * ranks.size, "train.precision": precision}
        if request.config.getoption("--no-fallback"):
            keys |= {"train.kernels": "triton", "train.cuda_graph": True}
        chosen = checked_runtime(Config().override(keys), ranks)
        announce({}, chosen.notes)
        return chosen

    with join_ranks() as ranks:
        yield checked


@pytest.fixture(scope="session")
def images(request: pytest.FixtureRequest, tmp_path_factory: pytest.TempPathFactory) -> Index:
    """Return the index of the user's dataset, or of generated JPEGs of ImageNet's usual size."""
    given = request.config.getoption("--images")
    folder: Path = given or write_patterns(tmp_path_factory.mktemp("images"), 48, (375, 500), 0)
    return open_index(folder)


@pytest.fixture
def meter(
    request: pytest.FixtureRequest,
    benchmark: Any,
    runtime_in: Callable[[str], Runtime],
    sizes: Sizes,
    visit: int,
) -> Iterator[Meter]:
    option = request.config.getoption
    yield Meter(
        benchmark=benchmark,
        runtime=runtime_in(precision_of(sizes)),
        measurements=option("--measurements"),
        quick=option("--quick"),
        strict=option("--no-fallback"),
        sizes=sizes,
        swept={key: sizes[key] for key in parse_sweep(option("--sweep"))},
    )
    torch.compiler.reset()
    gc.collect()
    torch.cuda.empty_cache()
