"""Packing from real servers on loopback, which drop connections and go away."""

import json
import socket
import threading
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.data.readers.test_archives import zip_of
from tests.data.writing import (
    assert_same_pack,
    by_class,
    listed,
    pack,
    photos,
    refusal,
    tar_of,
    write_files,
)
from tests.support import MOCOFAST, finish, start

pytestmark = pytest.mark.usefixtures("short_pauses")

SHARDS = {
    f"shard-{n:03d}.tar": tar_of(photos(6, first=6 * n) | {f"{6 * n:04d}.cls": b"1"})
    for n in range(9)
}


@contextmanager
def serving(server):
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    try:
        yield f"http://127.0.0.1:{server.server_port}"
    finally:
        server.shutdown()
        server.server_close()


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
    for module in ("s3fs", "flask_cors"):
        pytest.importorskip(module)
    boto3, moto = pytest.importorskip("boto3"), pytest.importorskip("moto.server")
    from werkzeug.serving import make_server

    s3 = FlakyS3(moto.create_backend_app("s3"))
    with serving(make_server("127.0.0.1", 0, s3, threaded=True)) as endpoint:
        for name, value in {
            "AWS_ENDPOINT_URL": endpoint,
            "FSSPEC_S3_ENDPOINT_URL": endpoint,
            "AWS_ACCESS_KEY_ID": "dummy",
            "AWS_SECRET_ACCESS_KEY": "dummy",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "NO_PROXY": "127.0.0.1",
            "MOTO_S3_DEFAULT_MAX_KEYS": "4",
        }.items():
            monkeypatch.setenv(name, value)
        client = boto3.client("s3", endpoint_url=endpoint)
        client.create_bucket(Bucket="bucket")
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
        output, errors = finish(start(*MOCOFAST, "data", "pack", "s3://bucket/shards", *options))
        assert s3.drops and s3.later_pages >= 2 and "shard-004.tar" in errors
        assert json.loads(output).items() >= {"images": 54, "shards": 11, "unusable": []}.items()
        pack("s3://bucket/loose/", tmp_path / "loose.s3", "--shard_size=5")
        pack("s3://bucket/shards/shard-{000..008}.tar", tmp_path / "range.s3", "--shard_size=5")
    for ours, local in ("shards", "shards"), ("range", "shards"), ("loose", "loose"):
        assert_same_pack(tmp_path / f"{ours}.s3", tmp_path / f"{local}.local")


@pytest.fixture
def web(tmp_path, monkeypatch):
    """Python's own file server, whose class attributes make it misbehave."""
    pytest.importorskip("aiohttp")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")

    class Handler(SimpleHTTPRequestHandler):
        knows_ranges, drops, status_of, requests = False, 0, staticmethod(lambda path: None), []

        def do_GET(self):
            self.requests.append((self.path, self.headers["Range"]))
            if status := self.status_of(self.path):
                return self.send_error(status)
            if not (self.knows_ranges and self.headers["Range"]):
                return super().do_GET()
            start = int(self.headers["Range"].removeprefix("bytes=").rstrip("-"))
            with open(self.translate_path(self.path), "rb") as file:
                self.send_response(206)
                self.send_header("Content-Length", file.seek(0, 2) - start)
                self.end_headers()
                file.seek(start)
                self.copyfile(file, self.wfile)

        def copyfile(self, source, target):
            Handler.drops -= 1
            target.write(source.read(1000 if Handler.drops >= 0 else -1))

        def log_message(self, *args):
            pass

    handler = partial(Handler, directory=tmp_path / "served")
    with serving(ThreadingHTTPServer(("127.0.0.1", 0), handler)) as Handler.url:
        yield Handler


@pytest.mark.parametrize("knows_ranges", [True, False])
@pytest.mark.parametrize("name", ["a.tar.gz", "a.zip", "a.parquet"])
def test_a_download_goes_on_after_its_connection_drops(web, tmp_path, name, knows_ranges):
    files = by_class()
    source = write_files(
        tmp_path / "served", {"a.tar.gz": tar_of(files, "w:gz"), "a.zip": zip_of(files)}
    )
    if name == "a.parquet":
        from tests.data.readers.test_parquet import write

        write(source / name, image=list(files.values()))
    pack(source / name, tmp_path / "local")
    web.drops, web.knows_ranges = 4, knows_ranges
    pack(f"{web.url}/{name}?signature=a*b", tmp_path / "out")
    assert web.drops < 0
    assert_same_pack(tmp_path / "out", tmp_path / "local")


def test_a_server_that_stays_down_is_named_and_later_only_the_rest_is_fetched(
    web, tmp_path, capsys
):
    pack(write_files(tmp_path / "served", SHARDS), tmp_path / "local")
    url = web.url + "/shard-{000..008}.tar"
    web.status_of = staticmethod(lambda path: 503 if "007" in path else None)
    errors = refusal(capsys, "data", "pack", url, "--out", tmp_path / "out", "--workers=0")
    assert f"error: Cannot read {web.url}/shard-007.tar: 503" in errors
    web.status_of, web.requests = staticmethod(lambda path: None), []
    pack(url, tmp_path / "out")
    assert [path for path, _ in web.requests] == ["/shard-007.tar", "/shard-008.tar"]
    assert_same_pack(tmp_path / "out", tmp_path / "local")


def test_loose_files_that_are_refused_count_as_unusable(web, tmp_path, capsys):
    pack(write_files(tmp_path / "served", by_class()), tmp_path / "local")
    words = "data", "pack", f"{web.url}/", "--out", tmp_path / "out", "--workers=0"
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
