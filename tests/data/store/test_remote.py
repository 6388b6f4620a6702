"""Training and evaluating straight from a server, and from storage that is slow to answer."""

import io
import os
import shutil
import signal
import threading
from contextlib import closing, suppress
from functools import cache as cache_calls
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import mocofast
from mocofast.base.errors import StorageAway
from mocofast.data.backends.choice import choose_loader
from mocofast.data.config import DataConfig
from mocofast.data.images.errors import ShardRewritten
from mocofast.data.index.cache import open_index
from mocofast.data.index.changes import check_shards
from mocofast.data.loader import Loader
from mocofast.data.parallel.process_pool import map_in_processes
from mocofast.data.sampling.sampler import Sampler
from mocofast.data.store.cache import NodeCache
from mocofast.data.unusable import load_all
from tests.data.servers import s3_server, web_server
from tests.data.writing import by_class, contents, pack, photo, refusal, tar_of, write_files
from tests.forked import Forked
from tests.support import cli, flags, losses, newest, rows, tiny, two_views

COUNT, STREAMS = 2600, 2  # So that a window is a tenth of the dataset.


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache/mocofast/remote/pieces"


def bitmap(number):
    pixels = np.random.default_rng(number).integers(0, 256, (8, 8, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(buffer := io.BytesIO(), "BMP")
    return buffer.getvalue()


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """The same unlabelled images, as plain tars and as a pack."""
    folder = tmp_path_factory.mktemp("served")
    for shard in range(2):
        members = {f"{n:04d}.bmp": bitmap(n) for n in range(COUNT)[shard * 1300 :][:1300]}
        write_files(folder / "tars", {f"{shard}.tar": tar_of(members)})
    pack(folder / "tars", folder / "packed", "--shard_size=1000")
    return folder


@pytest.fixture
def server(served):
    with web_server(served) as handler:
        yield handler


def size_of(folder, pattern="*"):
    total = 0
    for file in folder.glob(pattern):
        with suppress(FileNotFoundError):
            total += file.stat().st_size
    return total


def sampler(**keys):
    return Sampler(
        count=COUNT,
        batch_size=20,
        groups=two_views(size=16),
        order="shards",
        streams=STREAMS,
        **keys,
    )


@pytest.mark.parametrize("workers", [0, 3])
def test_two_epochs_take_few_requests_and_bytes_and_stay_in_a_small_cache(
    served, server, cache, workers
):
    whole = size_of(served / "packed", "*.tar")
    index = open_index(f"{server.url}/packed", DataConfig(cache_gb=0.35 * whole / 1e9))
    plans, server.sent = sampler(epochs=2), []

    def read(step):
        plan = plans.plan(step)
        return plan.ids, list(load_all(index, plan, lambda _, data: data, [])), size_of(cache)

    for ids, files, kept in map_in_processes(read, range(2 * plans.steps_per_epoch), workers):
        assert files == list(map(bitmap, ids)) and kept <= 0.35 * whole
    assert len(server.sent) < 2 * COUNT / 50 and whole < sum(server.sent) < 2 * 1.2 * whole


def test_a_piece_that_is_finished_while_the_cache_is_counted_still_counts(cache, monkeypatch):
    node, is_writing, is_listed = NodeCache(1000 / 1e9), threading.Event(), threading.Event()
    node.fill("old", lambda: bytes(400))
    slow = threading.Thread(target=node.fill, args=("slow", lambda: bytes(400)))

    def list_and_linger(folder):
        files = list(folder.glob("*"))
        is_listed.set()
        slow.join(0.2)
        return files

    monkeypatch.setattr(os, "fdatasync", lambda _: (is_writing.set(), is_listed.wait()))
    monkeypatch.setattr(Path, "iterdir", list_and_linger)
    slow.start()
    is_writing.wait()
    node.fill("new", lambda: bytes(400))
    slow.join()
    assert sorted(os.listdir(cache)) == ["new", "slow"]


def test_a_dataset_that_fits_is_fetched_once_in_any_order_and_one_that_does_not_is_still_read(
    served, server, cache
):
    samples = np.random.default_rng(0).permutation(COUNT)[:100].tolist()
    for cache_gb, most_requests in (0, 100), (1, 24), (1, 0):
        index = open_index(f"{server.url}/packed", DataConfig(cache_gb=cache_gb))
        server.sent = []
        assert list(index.read_all(samples)) == list(map(bitmap, samples))
        assert sum(size > 1 for size in server.sent) <= most_requests
        assert bool(size_of(cache)) == bool(cache_gb)


def test_a_run_that_an_outage_kept_from_coming_ahead_still_comes_whole(server, short_pauses):
    index, runs = open_index(f"{server.url}/packed", DataConfig(cache_gb=0.001)), [(0, 0)]
    server.status_of = staticmethod(lambda path: 503)
    with pytest.raises(StorageAway):
        list(index.read_all([0], runs))
    server.status_of, server.sent = staticmethod(lambda path: None), []
    assert list(index.read_all(range(128), runs)) == list(map(bitmap, range(128)))
    assert sum(size > 1 for size in server.sent) == 1


def test_a_changed_object_is_noticed_during_a_run_and_never_comes_from_the_cache(
    web, tmp_path, monkeypatch
):
    """Its images keep their names, sizes and places, so only the server's tag tells."""
    monkeypatch.setattr("mocofast.data.store.store._SECONDS_A_VERSION_HOLDS", 1e-6)

    def upload(first, count=256):
        members = {f"{n}.bmp": bitmap(first + n) for n in range(count)}
        write_files(tmp_path / "served", {"0.tar": tar_of(members), "1.tar": tar_of(by_class(256))})

    upload(first=0)
    index = open_index(url := web.url + "/{0,1}.tar")
    index.pin(pinned := tmp_path / "index.pt")
    assert next(index.read_all([0])) == bitmap(0)
    upload(first=1000)
    assert isinstance(next(index.read_all([200])), ShardRewritten)
    assert next(open_index(url).read_all([0])) == bitmap(1000)

    for first, count in (1000, 256), (0, 9):
        upload(first, count)
        with pytest.raises(mocofast.UsageError, match=r" 0\.tar was cut or rewritten"):
            check_shards(open_index(url, pinned=pinned))
    upload(first=0)
    assert check_shards(open_index(url, pinned=pinned)) == []


def job(data, out):
    """With no C++ kernel, which each test's empty cache would have to build."""
    keys = {"train.stop_at_step": 6, "train.checkpoint_every": 2, "train.kernels": "torch"}
    return flags(data, out, keys)


@pytest.fixture(scope="module")
def local_losses(served, tmp_path_factory):
    @cache_calls
    def on(ranks):
        out = tmp_path_factory.mktemp("local")
        words = "pretrain", *job(served / "packed", out), "--data.order=shards"
        assert [rank.status() for rank in Forked.ranks([words] * ranks)] == [0] * ranks
        return losses(out)

    return on


@pytest.mark.slow
def test_from_s3_a_pack_and_plain_tars_give_the_local_losses(
    served, local_losses, tmp_path, monkeypatch
):
    with s3_server(monkeypatch) as (_, client):
        for file in filter(os.path.isfile, served.rglob("*")):
            client.upload_file(file, "bucket", str(file.relative_to(served)))
        for name, workers in ("packed", 1), ("tars/", 0):
            cli(
                "pretrain",
                *job(f"s3://bucket/{name}", tmp_path / name),
                f"--data.workers={workers}",
            )
            assert losses(tmp_path / name) == local_losses(1)
            assert newest(tmp_path / name)["config"]["data"]["order"] == "shards"
        for name, content in {"a.jpg": photo(0), "empty.jpg": b""}.items():
            client.put_object(Bucket="bucket", Key=f"loose/{name}", Body=content)
        (unusable,) = cli("data", "scan", "s3://bucket/loose", "--workers=0")["unusable"]
        assert unusable["path"] == "s3://bucket/loose/empty.jpg"
        stages = cli("profile", *job("s3://bucket/packed", ""), "--rounds=1", "--data.backend=cpu")
        assert "reading" in [stage["stage"] for stage in stages["stages"]]


@pytest.mark.parametrize("ranks", [1, 2])
def test_an_outage_and_a_kill_change_no_loss(server, local_losses, tmp_path, ranks):
    words = "pretrain", *job(f"{server.url}/packed", tmp_path / "run"), "--data.cache_gb=0"
    brief = "from mocofast.base import outages; outages.HICCUP_S = 0.01"
    gate = threading.Event()

    def away_after_the_first_step(path):
        return 503 if rows(tmp_path / "run") and not gate.is_set() else None

    server.status_of = staticmethod(away_after_the_first_step)
    first = Forked.ranks([words] * ranks, brief)
    first[0].wait_for(lambda: any("Waiting up to 120" in rank.output for rank in first))
    gate.set()
    first[0].wait_for(lambda: any(tmp_path.glob("run/checkpoints/step-*.pt")))
    for rank in first:
        with suppress(ProcessLookupError):
            os.killpg(rank.pid, signal.SIGKILL)
        rank.status()
    again = Forked.ranks([["pretrain", f"--out={tmp_path}/run", "--train.stop_at_step=6"]] * ranks)
    assert [rank.status() for rank in again] == [0] * ranks
    assert losses(tmp_path / "run") == local_losses(ranks)
    assert rows(tmp_path / "run", "unusable.jsonl") == [] and "cache_gb is 0" in first[0].output


@pytest.mark.parametrize("knows_ranges", [True, False])
def test_evaluation_from_a_pack_a_pattern_and_a_list_is_the_local_one(
    web, trained, tmp_path, knows_ranges
):
    files, web.knows_ranges = dict(sorted(by_class(12).items())), knows_ranges
    local = write_files(tmp_path / "served/loose", files)
    write_files(local.parent, {"0.tar": tar_of(files), "list.txt": "\n".join(files).encode()})
    pack(local, tmp_path / "served/packed")
    wanted = mocofast.evaluate(trained, local, local, workers=0)
    for name in ("packed", "{0..0}.tar", "list.txt"):
        url, keys = f"{web.url}/{name}", {"root": f"{web.url}/loose"}
        assert contents(url, **keys) == contents(local)
        assert mocofast.evaluate(trained, url, local, workers=0, **keys) == wanted


def test_a_missing_remote_image_is_unusable_and_a_wrong_url_is_named(web, tmp_path, capsys):
    served = write_files(tmp_path / "served", by_class(4))
    (served / "list.txt").write_text("\n".join([*by_class(4), "gone.jpg"]))
    (unusable,) = cli("data", "scan", f"{web.url}/list.txt", "--workers=0")["unusable"]
    assert unusable["path"] == f"{web.url}/gone.jpg" and "404" in unusable["reason"]
    assert "404" in refusal(capsys, "pretrain", *flags(f"{web.url}/nothing", tmp_path / "run"))


def test_a_stored_run_keeps_its_order_when_its_data_moves_to_a_server(served, server, tmp_path):
    mocofast.pretrain(tiny(served / "packed", tmp_path / "a", {"train.stop_at_step": 1}))
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    for run, data in ("a", served / "packed"), ("b", f"{server.url}/packed"):
        cli("pretrain", f"--out={tmp_path / run}", f"--data.path={data}", "--train.stop_at_step=3")
    assert losses(tmp_path / "a") == losses(tmp_path / "b")


def test_shards_stay_open_and_slow_files_are_opened_side_by_side(tmp_path, monkeypatch):
    loose = open_index(write_files(tmp_path / "loose", by_class(32)))
    shards = open_index(write_files(tmp_path / "tars", {"0.tar": tar_of(by_class(32))}))
    opened, together = [], threading.Barrier(8, timeout=60)

    def slow_open(path, *args, real=os.open):
        opened.append(path)
        # The first shows that the storage is slow. The next eight can only end together.
        together.wait() if 1 < len(opened) <= 9 else threading.Event().wait(0.002)
        return real(path, *args)

    settings = choose_loader(DataConfig(image_size=16, workers=0), torch.device("cpu"))
    plan_of = Sampler(count=32, batch_size=16, groups=two_views(size=16)).plan
    monkeypatch.setattr(os, "open", slow_open)
    for source in (loose, shards):
        with closing(Loader(source, settings).stream(plan_of, range(2))) as stream:
            assert [views.unusable for views in stream] == [[], []]
    assert len(opened) <= 32 + 1
