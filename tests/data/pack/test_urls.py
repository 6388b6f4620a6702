"""Packing from real servers on loopback, which drop connections and go away."""

import json
import socket

import pytest

from mocofast.data.index.cache import open_index
from mocofast.data.store.clients import Local
from tests.data.readers.test_archives import zip_of
from tests.data.readers.test_parquet import write
from tests.data.servers import s3_server
from tests.data.writing import (
    assert_same_pack,
    by_class,
    contents,
    listed,
    pack,
    photo,
    photos,
    refusal,
    tar_of,
    write_files,
)
from tests.support import MOCOFAST, cli, finish, start_warm

pytestmark = pytest.mark.usefixtures("short_pauses")

SHARDS = {
    f"shard-{n:03d}.tar": tar_of(photos(6, first=6 * n) | {f"{6 * n:04d}.cls": b"1"})
    for n in range(9)
}


class FlakyS3:
    """moto's S3. It cuts every download of one key halfway, until the client starts afresh."""

    def __init__(self, app):
        self.app, self.key, self.drops, self.later_pages = app, None, 0, 0

    def __call__(self, environ, start_response):
        method, is_target = environ["REQUEST_METHOD"], environ["PATH_INFO"] == self.key
        self.later_pages += "continuation-token" in environ["QUERY_STRING"]
        if is_target and method == "HEAD" and self.drops:
            self.key = None
        body = b"".join(self.app(environ, start_response))
        if is_target and method == "GET":
            self.drops += 1
            yield body[: len(body) // 2]
            environ["werkzeug.socket"].shutdown(socket.SHUT_RDWR)
        else:
            yield body


def test_s3_with_a_dropped_connection_and_a_listing_of_several_pages(tmp_path, monkeypatch):
    with s3_server(monkeypatch, FlakyS3) as (s3, client):
        for folder, files in {"shards": SHARDS, "loose": by_class(12)}.items():
            pack(
                write_files(tmp_path / folder, files),
                tmp_path / f"{folder}.local",
                "--shard_size=5",
            )
            for name, content in (files | {"": b""}).items():
                client.put_object(Bucket="bucket", Key=f"{folder}/{name}", Body=content)

        s3.key = "/bucket/shards/shard-004.tar"
        options = "--out", tmp_path / "shards.s3", "--shard_size=5", "--workers=2", "--json"
        output, errors = finish(
            start_warm(*MOCOFAST, "data", "pack", "s3://bucket/shards", *options)
        )
        assert s3.drops and s3.later_pages >= 2 and "shard-004.tar" in errors
        assert json.loads(output).items() >= {"images": 54, "shards": 11, "unusable": []}.items()
        pack("s3://bucket/loose/", tmp_path / "loose.s3", "--shard_size=5")
        pack("s3://bucket/shards/shard-{000..008}.tar", tmp_path / "range.s3", "--shard_size=5")
    for ours, local in ("shards", "shards"), ("range", "shards"), ("loose", "loose"):
        assert_same_pack(tmp_path / f"{ours}.s3", tmp_path / f"{local}.local")


@pytest.mark.parametrize("knows_ranges", [True, False])
@pytest.mark.parametrize("name", ["a.tar.gz", "a.zip", "a.parquet"])
def test_a_download_goes_on_after_its_connection_drops(web, tmp_path, name, knows_ranges):
    files = by_class()
    source = write_files(
        tmp_path / "served", {"a.tar.gz": tar_of(files, "w:gz"), "a.zip": zip_of(files)}
    )
    if name == "a.parquet":
        write(source / name, image=list(files.values()))
    pack(source / name, tmp_path / "local")
    web.drops, web.knows_ranges = 4, knows_ranges
    pack(f"{web.url}/{name}?signature=a*b", tmp_path / "out")
    assert web.drops < 0
    assert_same_pack(tmp_path / "out", tmp_path / "local")


def test_a_server_that_stays_down_is_named_and_later_only_the_rest_is_fetched(
    web, tmp_path, capsys, monkeypatch
):
    monkeypatch.setattr("mocofast.data.pack.parts.PART_BYTES", 1)
    pack(write_files(tmp_path / "served", SHARDS), tmp_path / "local")
    url = web.url + "/shard-{000..008}.tar"
    # It answers for the size, and fails on the content.
    web.status_of = staticmethod(
        lambda p: 503 if "007" in p and web.requests.count(p) > 1 else None
    )
    errors = refusal(capsys, "data", "pack", url, "--out", tmp_path / "out", "--workers=0")
    assert f"error: Cannot read {web.url}/shard-007.tar: 503" in errors
    web.status_of, web.sent = staticmethod(lambda path: None), []
    pack(url, tmp_path / "out")
    assert [size for size in web.sent if size > 1] == list(map(len, SHARDS.values()))[7:]
    assert_same_pack(tmp_path / "out", tmp_path / "local")


def test_loose_files_that_are_refused_count_as_unusable(web, tmp_path, capsys):
    pack(write_files(tmp_path / "served", by_class()), tmp_path / "local")
    (tmp_path / "served/list.txt").write_text("\n".join(sorted(by_class())))
    words = "data", "pack", f"{web.url}/list.txt", "--out", tmp_path / "out", "--workers=0"
    web.status_of = staticmethod(lambda path: 404 if "/dog/" in path and "jpg" in path else None)
    assert f"{web.url}/dog/01.jpg: cannot read" in refusal(capsys, *words)
    web.status_of = staticmethod(lambda path: 404 if "31.jpg" in path else None)
    (unusable,) = pack(words[2], words[4])["unusable"]
    assert unusable["path"] == f"{web.url}/dog/31.jpg" and "cannot read" in unusable["reason"]
    assert listed(tmp_path / "out") == listed(tmp_path / "local")


def test_a_wrong_url_is_named(web, tmp_path, capsys):
    for url, cause in (f"{web.url}/none.tar", "404"), ("nosuch://a/b.tar", "nosuch"):
        assert cause in refusal(capsys, "data", "pack", url, "--out", tmp_path / "out")
    assert not list(tmp_path.glob("out*"))


def test_a_busy_server_is_waited_for(web, tmp_path, monkeypatch):
    monkeypatch.setattr("mocofast.base.outages.LISTING_S", 30)
    write_files(tmp_path / "served", SHARDS)
    web.status_of = staticmethod(lambda path: 503 if len(web.requests) < 4 else None)
    assert pack(f"{web.url}/shard-000.tar", tmp_path / "out")["images"] == 6


def test_a_signed_query_reaches_the_server_as_it_was_typed(web, tmp_path):
    query = "?mark=ab%2Fcd%7e&until=10%3A00"
    write_files(tmp_path / "served", SHARDS)
    web.status_of = staticmethod(lambda path: None if path.endswith(query) else 403)
    assert pack(f"{web.url}/shard-00{{0,1}}.tar{query}", tmp_path / "out")["images"] == 12


def test_a_file_without_a_suffix_is_known_by_its_first_bytes(web, tmp_path):
    files = by_class(4)
    write_files(tmp_path / "served", {"tar": tar_of(files), "zip": zip_of(files)})
    write(tmp_path / "served/parquet", image=list(files.values()))
    for name in ("tar", "zip", "parquet"):
        pack(f"{web.url}/{name}?id=3", tmp_path / name)
        assert [data for data, _ in contents(tmp_path / name)] == list(files.values())


@pytest.mark.parametrize("name", ["set/", "set", "set/*/*.jpg"])
def test_a_web_folder_is_refused_with_what_to_give(web, tmp_path, capsys, name):
    write_files(tmp_path / "served/set", by_class(4))
    words = "data", "pack", f"{web.url}/{name}", "--out", tmp_path / "out"
    assert "a list of URLs" in refusal(capsys, *words)


def test_lists_of_urls_with_odd_names_and_of_archives(web, tmp_path):
    files = {f"{name}/{n} #é.jpg": photo(n) for n, name in enumerate(["jack-o'-lantern", "a b"])}
    served = write_files(tmp_path / "served", files | SHARDS)
    lists = {"images.txt": files, "tars.txt": list(SHARDS)[:2]}
    for name, lines in lists.items():
        (tmp_path / name).write_text("".join(f"{web.url}/{line}\n" for line in lines))
        pack(tmp_path / name, tmp_path / f"{name}.out")
    assert contents(tmp_path / "images.txt.out") == [(c, n.split("/")[0]) for n, c in files.items()]
    assert contents(tmp_path / "tars.txt.out") == contents(served / "shard-00{0,1}.tar")


def test_a_continued_pack_takes_the_new_bytes_of_a_loose_file_behind_a_url(web, tmp_path, capsys):
    served = write_files(tmp_path / "served", dict.fromkeys(by_class(12), b"x") | photos(12))
    (served / "list.txt").write_text("\n".join([*photos(12), *by_class(12)]))
    words = "data", "pack", f"{web.url}/list.txt", "--out", tmp_path / "out", "--shard_size=4"
    assert "12 of 24 files" in refusal(capsys, *words)
    write_files(served, by_class(12) | {"0001.jpg": photo(99)})
    assert cli(*words)["unusable"] == [] and contents(tmp_path / "out")[1][0] == photo(99)


@pytest.mark.parametrize("command", ["index", "pack"])
def test_a_shards_version_is_taken_once_and_checked_once(tmp_path, monkeypatch, command):
    """On remote storage each of these is a request."""
    asked, real = [], Local.version
    shards = write_files(tmp_path / "shards", SHARDS)
    monkeypatch.setattr(Local, "version", lambda self, path: asked.append(path) or real(self, path))
    if command == "pack":
        pack(shards, tmp_path / "packed", "--workers=0")
    else:
        open_index(shards)
    assert {asked.count(str(shards / name)) for name in SHARDS} == {2}
