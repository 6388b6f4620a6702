"""Reading from web servers that cap ranges, redirect, ask for pauses, or have several replicas."""

import logging
import os
import select
import shutil
import socket
import ssl
import subprocess
import time
from base64 import b64encode
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler
from itertools import count
from urllib.parse import urlsplit

import numpy as np
import pytest

from mocofast import UsageError
from mocofast.base import outages
from mocofast.base.errors import StorageAway
from mocofast.data.images.errors import ShardRewritten, UnreadableFile
from mocofast.data.index.cache import open_index
from mocofast.data.index.changes import check_shards
from mocofast.data.parallel.process_pool import map_in_processes
from mocofast.data.store.store import Store
from tests.data.servers import Server, serving, web_server
from tests.data.writing import bitmaps, contents, pack, refusal, tar_of, write_files

pytestmark = pytest.mark.usefixtures("short_pauses")

CONTENT = np.random.default_rng(0).bytes(39_909)
LOGIN = f"Basic {b64encode(b'me:hunter2').decode()}"


@pytest.fixture
def served(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return write_files(tmp_path / "served", {"a.jpg": CONTENT})


def with_login(url):
    return url.replace("://", "://me:hunter2@")


@pytest.mark.parametrize("states_size", [True, False])
@pytest.mark.parametrize(
    "range_of",
    [
        lambda start, end: (start, min(end, start + 10_000)),
        lambda start, end: (start // 4096 * 4096, (start // 4096 + 1) * 4096),
    ],
    ids=["at most 10,000 bytes", "one whole block"],
)
def test_a_reply_with_a_part_of_the_range_is_completed(web, served, range_of, states_size, caplog):
    web.range_of, web.states_size = staticmethod(range_of), states_size
    store, url = Store(), f"{web.url}/a.jpg"
    assert store.read(url) == CONTENT
    assert store.read(url, 5000, 25_000) == CONTENT[5000:30_000]
    assert store.read(url, 39_000, 5000) == CONTENT[39_000:]
    with store.open(url) as stream:
        assert stream.read() == CONTENT
    assert caplog.messages == []


def test_a_reply_with_other_bytes_than_were_asked_for_is_never_used(web, served):
    for shift, cause in (7, "Content-Range"), (-100, "none of the bytes"):
        web.range_of = staticmethod(lambda start, end, shift=shift: (start + shift, end + shift))
        with pytest.raises(StorageAway, match=cause):
            Store().read(f"{web.url}/a.jpg", 1000, 100)


@pytest.mark.parametrize("form", ["0.tar", "packed", "list.txt"])
def test_nothing_is_kept_between_starts_of_what_has_no_etag_and_no_time(web, served, form):
    web.stamps_of = staticmethod(lambda file: {})
    for first in (0, 100):
        files = bitmaps(20, first)
        lines = (f"{name} class{first + 100}" for name in files)
        write_files(served, files | {"0.tar": tar_of(files), "list.txt": "\n".join(lines).encode()})
        shutil.rmtree(served / "packed", ignore_errors=True)
        pack(served / "0.tar", served / "packed")

        index = open_index(f"{web.url}/{form}")
        assert list(index.read_all(range(20))) == list(files.values())
        assert form != "list.txt" or index.labels.classes == [f"class{first + 100}"]
    assert len(list(index.file.parent.glob("*.pt"))) == 1


def test_the_pieces_of_a_file_without_an_etag_serve_one_start_only(web, served):
    web.stamps_of, url = staticmethod(lambda file: {}), f"{web.url}/a.jpg"
    for content in (CONTENT, CONTENT[::-1]):
        write_files(served, {"a.jpg": content})
        store = Store(cache_gb=1)
        assert store.read(url, 10, 90, [store.prefetch(url, 0, 1000)]) == content[10:100]


def test_reads_share_connections_but_processes_do_not(web, served):
    store, url = Store(), f"{web.url}/a.jpg"

    def read_often(_):
        store.version(url)
        return [store.read(url, start, 100) for start in range(20)]

    wanted = [CONTENT[start:][:100] for start in range(20)]
    assert read_often(0) == wanted and len(web.connections) == 1
    assert list(map_in_processes(read_often, range(4), workers=2)) == [wanted] * 4
    assert read_often(0) == wanted and len(web.connections) == 3


@pytest.fixture
def clock(monkeypatch):
    """Time that passes only while the retries sleep."""

    class Clock:
        now = time.monotonic()

        def monotonic(self):
            return self.now

        def sleep(self, seconds):
            self.now += seconds

    clock = Clock()
    for module in ("mocofast.base.outages", "mocofast.data.store.web"):
        monkeypatch.setattr(f"{module}.time", clock)
    return clock


@pytest.mark.parametrize(("status", "as_date"), [(429, False), (503, True)])
def test_no_request_is_made_in_the_pause_that_a_server_asks_for(
    web, served, clock, status, as_date
):
    start, times = clock.now, []
    pause = formatdate(time.time() + 100, usegmt=True) if as_date else 50
    web.status_of = staticmethod(lambda path: times.append(clock.now) or status * (len(times) == 1))
    web.more_headers = staticmethod(lambda path: {"Retry-After": pause})
    assert Store().version(f"{web.url}/a.jpg").size == len(CONTENT)
    assert len(times) == 2 and 49.9 < times[1] - start <= 100


def test_the_pause_outlasts_a_worker_and_a_signal_ends_it(web, served, clock):
    web.status_of = staticmethod(lambda path: 429)
    web.more_headers = staticmethod(lambda path: {"Retry-After": 3600})
    store, start = Store(), clock.now

    def load():
        return list(map_in_processes(store.read, [f"{web.url}/a.jpg"], workers=1))

    with pytest.raises(StorageAway, match="429"):
        outages.retrying(load, outages.OUTAGE_S, should_stop=lambda: clock.now > start + 5)
    assert len(web.requests) == 1 and clock.now < start + 7
    with pytest.raises(StorageAway, match="429"):  # Nor does it hold a run for an hour.
        outages.retrying(load, outages.OUTAGE_S)
    assert clock.now < start + 7 + 2 * outages.OUTAGE_S


def test_a_redirect_keeps_the_password_on_its_server_and_hides_it_from_others(web, served):
    with web_server(served) as other:
        signed = "/a.jpg?sig=a%2fb%7e[1]"
        places = {"/near.jpg": "a.jpg", "/far.jpg": other.url + signed, "/loop.jpg": "/loop.jpg"}
        web.status_of = staticmethod(lambda path: 302 * (path in places))
        web.more_headers = staticmethod(lambda path: {"Location": places[path]})
        store = Store([with_login(web.url)])
        assert store.read(f"{web.url}/near.jpg") == store.read(f"{web.url}/far.jpg") == CONTENT
        assert web.logins == [LOGIN] * 3
        assert (other.requests, other.logins) == ([signed], [None])
        with pytest.raises(UnreadableFile, match="redirects"):
            store.read(f"{web.url}/loop.jpg")


def test_the_clients_own_log_has_no_secret(web, served, caplog):
    with caplog.at_level(logging.DEBUG):
        Store([with_login(f"{web.url}/a.jpg?sig=c0ffee42")]).read(f"{web.url}/a.jpg")
    assert web.requests == ["/a.jpg?sig=c0ffee42"] and "GET" in caplog.text
    assert "c0ffee42" not in caplog.text and "hunter2" not in caplog.text


@pytest.fixture
def replicas(web, monkeypatch):
    """Three of them answer in turn, and each has its own ETag for a file."""
    monkeypatch.setattr("mocofast.data.store.store._SECONDS_A_VERSION_HOLDS", 1e-6)
    turns = count()
    web.stamps_of = staticmethod(lambda file: {"ETag": (next(turns) % 3, os.stat(file).st_mtime)})
    return web


def test_replicas_with_their_own_etags_serve_one_shard(replicas, served, tmp_path):
    files = bitmaps(600)
    write_files(served, {"0.tar": tar_of(files)})
    replicas.drops = 3
    pack(url := f"{replicas.url}/0.tar", tmp_path / "packed")
    assert replicas.drops < 0 and contents(tmp_path / "packed") == contents(served / "0.tar")

    index = open_index(url)
    assert list(index.read_all(range(600))) == list(files.values())
    assert check_shards(open_index(url, pinned=index.file)) == []


def test_a_file_that_is_replaced_on_all_replicas_is_noticed(replicas, served):
    store, url = Store(cache_gb=1), f"{replicas.url}/a.jpg"
    assert store.read(url, 0, 9, [store.prefetch(url, 0, 1000)]) == CONTENT[:9]
    with store.open(url) as stream:
        stream.seek(20_000)
        stream.read(9)
        write_files(served, {"a.jpg": CONTENT[::-1]})
        stream.seek(0)
        with pytest.raises(UsageError, match="changed while it was read"):
            stream.read(9)
    with pytest.raises(ShardRewritten):
        store.read(url, 1000, 9, [store.prefetch(url, 1000, 2000)])


@pytest.fixture
def tls(tmp_path):
    """A server's context, with a certificate for loopback that only this test may trust."""
    if not shutil.which("openssl"):
        pytest.skip("openssl makes the certificate")
    words = "req -x509 -newkey rsa:2048 -nodes -keyout tls.key -out tls.crt -subj /CN=loopback"
    words += " -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(["openssl", *words.split()], cwd=tmp_path, check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(tmp_path / "tls.crt", tmp_path / "tls.key")
    return context


class Proxy(BaseHTTPRequestHandler):
    """It passes connections on to a port on loopback, and notes who asked."""

    def do_GET(self):
        self.relay(urlsplit(self.path).port, f"GET {urlsplit(self.path).path} HTTP/1.0\r\n")

    def do_CONNECT(self):
        self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
        self.relay(int(self.path.rpartition(":")[2]), "")

    def relay(self, port, request):
        self.server.logins.append(self.headers["Proxy-Authorization"])
        with socket.create_connection(("127.0.0.1", port)) as server:
            server.sendall(
                f"{request}Range: {self.headers['Range']}\r\n\r\n".encode() * bool(request)
            )
            other = {server: self.connection, self.connection: server}
            while data := (ready := select.select(other, [], [])[0][0]).recv(1 << 16):
                other[ready].sendall(data)


@pytest.mark.parametrize("scheme", ["http", "https"])
def test_the_environment_names_the_proxy_and_the_certificates(
    served, tmp_path, monkeypatch, tls, scheme
):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    (proxy := Server(("127.0.0.1", 0), Proxy)).logins = []
    with web_server(served, tls if scheme == "https" else None) as web, serving(proxy) as address:
        url = f"{web.url}/a.jpg"
        if scheme == "https":
            with pytest.raises(StorageAway, match="CERTIFICATE_VERIFY_FAILED"):
                Store().read(url)
            monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "tls.crt"))
        monkeypatch.setenv(f"{scheme}_proxy", with_login(address).removeprefix("http://"))
        assert Store().read(url) == CONTENT and proxy.logins == [LOGIN]
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        assert Store().read(url) == CONTENT and proxy.logins == [LOGIN]


def test_a_password_of_digits_and_a_slash_is_refused_and_not_printed(web, tmp_path, capsys):
    for rest in ("/hunter2", "/hunter2==", "?hunter2"):
        # The user's name and the digits, if they were taken for an address, are this server's.
        login = f"127.1:{urlsplit(web.url).port}{rest}"
        url = web.url.replace("://", f"://{login}@") + "/a@2x.tar"
        errors = refusal(capsys, "data", "pack", url, "--out", tmp_path / "out")
        assert "%2F" in errors and "hunter2" not in errors and "127.1:" not in errors
    assert web.requests == []
