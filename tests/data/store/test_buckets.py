"""S3, Google Cloud Storage and the Hugging Face hub through their real clients, on loopback."""

from collections import Counter
from importlib import import_module

import numpy as np
import pytest
from fsspec.implementations.memory import MemoryFileSystem

from mocofast import UsageError
from mocofast.base.errors import StorageAway
from mocofast.data.images.errors import UnreadableFile
from mocofast.data.store.store import Store
from tests.data.servers import google_server, hub_server, s3_server
from tests.data.writing import by_class, contents, listed, pack, photos, write_files
from tests.support import cli

pytestmark = pytest.mark.usefixtures("short_pauses")

LARGE = np.random.default_rng(0).bytes(6_000_000)


class FailingS3:
    """moto's S3. It answers a listing with the error that `error_of(query)` names."""

    def __init__(self, app):
        self.app, self.error_of, self.pages = app, lambda query: None, Counter()

    def __call__(self, environ, start_response):
        if "list-type" in (query := environ["QUERY_STRING"]):
            self.pages[query] += 1
            if code := self.error_of(query):
                status = {"SlowDown": "503 Slow Down", "AccessDenied": "403 Forbidden"}[code]
                start_response(status, [("Content-Type", "application/xml")])
                return [f"<Error><Code>{code}</Code><Message>{code}</Message></Error>".encode()]
        return self.app(environ, start_response)


def upload(client, folder, files):
    for name, content in files.items():
        client.put_object(Bucket="bucket", Key=f"{folder}/{name}", Body=content)


def test_s3_repeats_only_the_page_of_a_listing_that_failed(tmp_path, monkeypatch):
    with s3_server(monkeypatch, FailingS3) as (s3, client):
        monkeypatch.setattr("botocore.retryhandler.random.random", lambda: 0.01)  # Its pauses.
        upload(client, "set", files := photos(16))
        s3.error_of = lambda query: sum(s3.pages.values()) % 2 and "SlowDown"
        store = Store()
        assert [name for name, _ in store.entries("s3://bucket/set", tmp_path)] == list(files)
        assert list(s3.pages.values()) == [2] * 4
        assert store.glob("s3://bucket/set/*.jpg") == [f"s3://bucket/set/{name}" for name in files]
        assert list(s3.pages.values()) == [4] * 4


def test_a_pattern_fails_on_a_folder_that_it_cannot_list_and_never_leaves_it_out(monkeypatch):
    with s3_server(monkeypatch, FailingS3) as (s3, client):
        upload(client, "set", files := by_class(6) | {"cat/more/9.jpg": b"x"})
        for pattern, wanted in {
            "*/*.jpg": sorted(by_class(6)),
            "**/*.jpg": sorted(files),
            "[c]at/0*": ["cat/00.jpg", "cat/02.jpg", "cat/04.jpg"],
            "*/": ["cat", "dog"],
        }.items():
            found = Store().glob(f"s3://bucket/set/{pattern}")
            assert found == [f"s3://bucket/set/{name}" for name in wanted]
        s3.error_of = lambda query: "dog" in query and "AccessDenied"
        assert len(Store().glob("s3://bucket/set/c*/*.jpg")) == 3
        with pytest.raises(UsageError, match="AccessDenied"):
            Store().glob("s3://bucket/set/*/*.jpg")


def packed_files(tmp_path):
    pack(write_files(tmp_path / "loose", by_class(12)), tmp_path / "packed", "--shard_size=5")
    return {file.name: file.read_bytes() for file in (tmp_path / "packed").iterdir()}


def test_a_pack_on_s3_needs_no_right_to_list(tmp_path, monkeypatch):
    with s3_server(monkeypatch, FailingS3) as (s3, client):
        upload(client, "packed", packed_files(tmp_path) | {"more.tar": b"x"})
        scan = "data", "scan", "s3://bucket/packed", "--workers=0"
        assert "more.tar was added" in cli(*scan)["notes"][0]
        s3.error_of = lambda query: "AccessDenied"
        assert cli(*scan).items() >= {"usable": 12, "notes": []}.items()


@pytest.fixture(params=["gs://bucket", "hf://datasets/me/set"])
def service(request, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    server = google_server if request.param.startswith("gs") else hub_server
    with server(monkeypatch, {"large.tar": LARGE}) as objects:
        objects.url = request.param
        yield objects


def test_a_pack_a_folder_and_a_pattern_give_the_local_images(service, tmp_path):
    service.files |= {f"packed/{name}": data for name, data in packed_files(tmp_path).items()}
    service.files |= {f"loose/{name}": data for name, data in by_class(12).items()}
    for path in ("packed", "loose", "loose/*/*.jpg"):
        assert contents(f"{service.url}/{path}") == contents(tmp_path / "loose")
    assert cli("data", "scan", f"{service.url}/packed", "--workers=0")["usable"] == 12


def test_a_read_fetches_its_range_and_no_more(service):
    assert Store().read(f"{service.url}/large.tar", 500, 100_000) == LARGE[500:100_500]
    assert service.bytes_sent == 100_000


def test_a_replaced_object_has_another_version(service):
    store, url = Store(), f"{service.url}/large.tar"
    before = store.version(url)
    assert store.version(url) == before
    service.files["large.tar"] = LARGE[::-1]
    assert store.version(url) != before


@pytest.mark.parametrize("status", [401, 403])
def test_a_denial_is_a_refusal_and_is_not_waited_for(service, status, caplog):
    store, url = Store(), f"{service.url}/large.tar"
    store.read(url, 0, 1)
    service.status_of = lambda request: status
    with pytest.raises(UnreadableFile):
        store.read(url, 0, 1)
    with pytest.raises(UsageError, match="Check its name and your access"):
        Store().version(url)
    assert "Waiting" not in caplog.text


def test_a_read_makes_one_attempt_so_that_a_signal_can_end_an_outage(service, monkeypatch):
    store, url = Store(), f"{service.url}/large.tar"
    store.read(url, 0, 1)
    monkeypatch.setattr("mocofast.base.outages.HICCUP_S", -1)
    service.status_of, service.requests = lambda request: 503, []
    with pytest.raises(StorageAway, match="503"):
        store.read(url, 0, 1)
    assert len(service.requests) == 1


def test_the_hub_gets_its_token(monkeypatch):
    with hub_server(monkeypatch, {"a.jpg": b"private"}) as hub:
        hub.status_of = lambda request: 401 * (request.headers["Authorization"] != "Bearer dummy")
        assert Store().read("hf://datasets/me/set/a.jpg") == b"private"


class Containers(MemoryFileSystem):
    """As in adlfs, `abfs://container@account/name` is the file `container/name`."""

    @classmethod
    def _strip_protocol(cls, path):
        container, _, rest = path.removeprefix("abfs://").partition("@")
        return super()._strip_protocol(f"{container}/{rest.partition('/')[2]}")


def test_an_azure_url_keeps_its_container(monkeypatch):
    monkeypatch.setitem(import_module("fsspec.registry")._registry, "abfs", Containers)
    monkeypatch.setattr(Containers, "store", {})
    monkeypatch.setattr(Containers, "pseudo_dirs", [""])
    Containers().pipe({f"/photos/set/{name}": data for name, data in by_class(4).items()})
    for path in ("set", "set/*/*.jpg"):
        url = f"abfs://photos@account.dfs.core.windows.net/{path}"
        assert listed(url) == [(name, name[:3]) for name in sorted(by_class(4))]
        assert [data for data, _ in contents(url)] == [d for _, d in sorted(by_class(4).items())]
