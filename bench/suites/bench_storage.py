"""Benchmarks of the data loader on slow and remote storage, compared with a local disk."""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from itertools import count, islice
from pathlib import Path

import pytest

from mocofast.bench.endless import endless_plans
from mocofast.bench.slow_storage import SlowServer, slow_mount
from mocofast.bench.suites.meter import Case, Meter
from mocofast.data.config import DataConfig
from mocofast.data.index.cache import open_index
from mocofast.data.index.index import Index
from mocofast.data.pack.convert import Converter
from mocofast.data.pack.pack import Pack
from mocofast.data.source import Runs, Source
from mocofast.engine.config import Config
from mocofast.engine.distributed.ranks import Ranks
from mocofast.engine.inputs import fitted_to, make_loader, make_sampler

_OPEN_S, _REQUEST_S = 0.02, 0.05
_MOST_IMAGES, _SHARD_SIZE, _CACHED_SHARE = 20_000, 1000, 0.3


class _OneAtATime(Index):
    """A baseline index that reads its images one after another, as a plain `Dataset` might.

    Each image costs a `stat` and an `open`.
    """

    def read_all(self, samples: Sequence[int], runs: Runs = ()) -> Iterator[bytes]:
        for file in map(self.file_of, samples):
            os.stat(file)
            with open(file, "rb") as stream:
                yield stream.read()


@pytest.fixture(scope="session")
def copies(
    request: pytest.FixtureRequest, images: Source, tmp_path_factory: pytest.TempPathFactory
) -> Path:
    """Return a folder with two copies of the dataset: files in `loose`, and shards in `packed`.

    The images are repeated if there are few.
    """
    folder = tmp_path_factory.mktemp("storage")
    least = 128 if request.config.getoption("--quick") else 2048
    (folder / "loose").mkdir()
    for number in range(min(_MOST_IMAGES, max(least, len(images)))):
        (folder / f"loose/{number:05d}.jpg").write_bytes(images.read(number % len(images)))
    Pack(
        source=str(folder / "loose"),
        out=folder / "packed",
        shard_size=_SHARD_SIZE,
        converter=Converter(DataConfig(), max_side=None),
        image_column="",
        workers=0,
    ).run()
    return folder


def _config(meter: Meter) -> Config:
    batch = meter.size(gpu=256, cpu=32, quick=8)
    return Config().override(
        {"train.batch_size": batch, "data.image_size": meter.size(224, 224, 32)}
    )


@pytest.mark.parametrize(
    ("form", "contender"),
    [
        *(("packed", contender) for contender in ("ours", "no delay")),
        *(("loose", contender) for contender in ("ours", "no delay", "one at a time")),
    ],
)
def bench_slow_mount(meter: Meter, copies: Path, form: str, contender: str) -> None:
    config, index = _config(meter), open_index(copies / form)
    if contender == "one at a time":
        index = _OneAtATime(index.stored, index.place, index.file)
    loader = make_loader(index, config.data, meter.runtime)
    plan_of, batches = (
        endless_plans(config, index, Ranks(meter.device)),
        loader.settings.workers,
    )
    name = "shards" if form == "packed" else "loose files"
    case = Case("storage", f"{name}, 20 ms an open", images=config.train.batch_size)
    with ExitStack() as stack:
        if contender != "no delay":
            stack.enter_context(slow_mount(copies, _OPEN_S))
        stream = stack.enter_context(closing(loader.stream(plan_of, count())))
        meter.time(case, contender, lambda: sum(1 for _ in islice(stream, batches)), batches)


@pytest.mark.parametrize("contender", ["ours", "one at a time"])
def bench_slow_reads(meter: Meter, copies: Path, contender: str) -> None:
    """Time reading loose files from a slow mount, without decoding them.

    That is the workers' whole job when a GPU does the decoding.
    """
    config, index = _config(meter), open_index(copies / "loose")
    if contender != "ours":
        index = _OneAtATime(index.stored, index.place, index.file)
    samples = range(min(32, config.train.batch_size))
    case = Case("storage", "reading loose files, 20 ms an open", images=len(samples))
    with slow_mount(copies, _OPEN_S):
        meter.time(case, contender, lambda: list(index.read_all(samples)))


@pytest.mark.parametrize("contender", ["ours", "local disk"])
@pytest.mark.parametrize("kind", ["S3", "HTTP"])
def bench_remote(
    meter: Meter,
    copies: Path,
    kind: str,
    contender: str,
    tmp_path: Path,
    monkeypatch: pytest.MonkeyPatch,
) -> None:
    """Time one epoch of loading shards from a slow local S3 or HTTP server, or from the disk.

    The epoch starts with an empty download cache, and each of its halves is timed as one round.
    """
    for module in ("s3fs", "moto", "flask_cors") if kind == "S3" else ("werkzeug", "urllib3"):
        pytest.importorskip(module)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    size = sum(file.stat().st_size for file in copies.glob("packed/*.tar"))
    server = SlowServer(_REQUEST_S)
    serving = server.as_s3 if kind == "S3" else server.as_web
    # The download cache must hold two windows of the epoch's order. A small dataset has few
    # windows, so the cache gets a larger share of it.
    share = max(_CACHED_SHARE, _CACHED_SHARE * _MOST_IMAGES / len(os.listdir(copies / "loose")))
    keys = {"data.order": "shards", "data.cache_gb": share * size / 1e9, "train.epochs": 1}
    with ExitStack() as stack:
        path = stack.enter_context(serving(copies / "packed")) if contender == "ours" else None
        config = _config(meter).override(keys)
        index = open_index(path or copies / "packed", config.data)
        config = fitted_to(index, config)
        sampler = make_sampler(config, len(index), Ranks(meter.device))
        loader, steps = make_loader(index, config.data, meter.runtime), sampler.steps_per_epoch // 2
        server.connections.value = server.requests.value = server.bytes_sent.value = 0
        stream = stack.enter_context(closing(loader.stream(sampler.plan, range(2 * steps))))
        cached: list[int] = []
        meter.benchmark.pedantic(
            lambda: cached.extend(_size_of(tmp_path) for _ in islice(stream, steps)), rounds=2
        )
    counts = {
        "images_a_request": len(index) / max(1, server.requests.value),
        "requests_a_connection": server.requests.value / max(1, server.connections.value),
        "share_fetched": server.bytes_sent.value / size,
        "share_cached": max(cached) / size,
    }
    case = Case("storage", f"shards on {kind}, 50 ms a request", images=config.train.batch_size)
    seconds = [half / steps for half in meter.benchmark.stats.stats.data]
    meter.record(case, contender, seconds, **(counts if path else {}))


def _size_of(cache: Path) -> int:
    size = 0
    for file in cache.glob("mocofast/remote/pieces/*"):
        with suppress(FileNotFoundError):
            size += file.stat().st_size
    return size
