"""The fixtures of the `bench_*.py` files. `mocofast bench` runs them under pytest-benchmark."""

import gc
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest
import torch

from mocofast.bench.suites.meter import Meter
from mocofast.console import announce
from mocofast.data.index.cache import open_index
from mocofast.data.index.index import Index
from mocofast.data.tools.synthetic import write_patterns
from mocofast.engine.config import Config
from mocofast.engine.distributed.ranks import join_ranks
from mocofast.engine.runtime.plan import Runtime
from mocofast.engine.training.startup_check import checked_runtime
from mocofast.kernels.dispatch import INTERPRETED


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--quick", action="store_true", help="small shapes, and no torch.compile")
    parser.addoption("--images", default="", help="a dataset for the loaders")
    parser.addoption("--measurements", type=Path, help="a file that gets a line for each one")
    parser.addoption("--no-fallback", action="store_true", help="fail where a fast path does")


@pytest.fixture(scope="session")
def runtime(request: pytest.FixtureRequest) -> Iterator[Runtime]:
    if INTERPRETED:
        pytest.exit("TRITON_INTERPRET is set, and the interpreter's speed means nothing.")
    with join_ranks() as ranks:
        # The kernels are checked at the sizes of one rank of the paper's eight.
        config = Config().override({"train.batch_size": 32 * ranks.size})
        if request.config.getoption("--no-fallback"):
            config = config.override({"train.kernels": "triton", "train.cuda_graph": True})
        chosen = checked_runtime(config, ranks)
        announce({}, chosen.notes)
        yield chosen


@pytest.fixture(scope="session")
def images(request: pytest.FixtureRequest, tmp_path_factory: pytest.TempPathFactory) -> Index:
    """The user's dataset, or generated JPEGs of ImageNet's usual size."""
    given = request.config.getoption("--images")
    folder: Path = given or write_patterns(tmp_path_factory.mktemp("images"), 48, (375, 500), 0)
    return open_index(folder)


@pytest.fixture
def meter(request: pytest.FixtureRequest, benchmark: Any, runtime: Runtime) -> Iterator[Meter]:
    option = request.config.getoption
    yield Meter(
        benchmark, runtime, option("--measurements"), option("--quick"), option("--no-fallback")
    )
    torch.compiler.reset()
    gc.collect()
    torch.cuda.empty_cache()
