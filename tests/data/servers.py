"""Real servers on loopback, which can be made to misbehave."""

import json
import os
import re
import threading
import zlib
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from importlib import import_module

import fsspec
import pytest


@contextmanager
def serving(server):
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    try:
        yield f"http://127.0.0.1:{server.server_port}"
    finally:
        server.shutdown()
        server.server_close()


class Server(ThreadingHTTPServer):
    request_queue_size = 128

    def handle_error(self, *_):
        """Clients hang up on a file that they need no more of."""


@contextmanager
def web_server(folder, tls=None):
    """Python's own file server, with ranges and keep-alive. Class attributes make it misbehave."""

    class Handler(SimpleHTTPRequestHandler):
        protocol_version, disable_nagle_algorithm = "HTTP/1.1", True
        knows_ranges, drops, status_of = True, 0, staticmethod(lambda path: None)
        requests, sent, logins, connections = [], [], [], []
        more_headers = staticmethod(lambda path: {})  # For the replies that `status_of` causes.
        stamps_of = staticmethod(lambda file: {"ETag": os.stat(file).st_mtime_ns})
        range_of = staticmethod(lambda start, end: (start, end))  # What it sends when asked.
        states_size = True

        def setup(self):
            self.connections.append(self.client_address)
            super().setup()

        def do_GET(self):
            self.requests.append(self.path)
            self.logins.append(self.headers["Authorization"])
            if status := self.status_of(self.path):
                return self.reply(status, self.more_headers(self.path))
            path = self.translate_path(self.path)
            if not (self.knows_ranges and os.path.isfile(path)):
                return super().do_GET()
            with open(path, "rb") as file:
                whole = file.read()
            start, last = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers["Range"]).groups()
            if int(start) >= len(whole):
                return self.reply(416, {})
            start, end = self.range_of(int(start), int(last or len(whole)) + 1)
            part, size = whole[start:end], len(whole) if self.states_size else "*"
            stated = {"Content-Range": f"bytes {start}-{start + len(part) - 1}/{size}"}
            self.reply(206, stated | self.stamps_of(path), part)

        def reply(self, status, headers, content=b""):
            self.send_response(status)
            for name, value in (headers | {"Content-Length": len(content)}).items():
                self.send_header(name, value)
            self.end_headers()
            if content:
                self.send(content)

        def copyfile(self, source, target):
            self.send(source.read())

        def send(self, content):
            Handler.drops -= len(content) > 1000
            self.sent.append(len(content))
            is_cut = Handler.drops >= 0 and len(content) > 1000
            self.close_connection |= is_cut
            self.wfile.write(content[:1000] if is_cut else content)

        def log_message(self, *args):
            pass

    server = Server(("127.0.0.1", 0), partial(Handler, directory=folder))
    if tls:
        server.socket = tls.wrap_socket(server.socket, server_side=True)
    with serving(server) as url:
        Handler.url = url.replace("http:", "https:") if tls else url
        yield Handler


@contextmanager
def wsgi_server(answer):
    """Serves `answer(request)`, which returns a werkzeug response. Yields its URL."""
    from werkzeug import Request
    from werkzeug.serving import make_server

    with serving(make_server("127.0.0.1", 0, Request.application(answer), threaded=True)) as url:
        yield url


@contextmanager
def s3_server(monkeypatch, wrap=lambda app: app):
    """moto's S3, with an empty `bucket`. Yields what `wrap` made of its app, and a client."""
    for module in ("s3fs", "flask_cors"):
        pytest.importorskip(module)
    boto3, moto = pytest.importorskip("boto3"), pytest.importorskip("moto.server")
    from werkzeug.serving import make_server

    app = wrap(moto.create_backend_app("s3"))
    with serving(make_server("127.0.0.1", 0, app, threaded=True)) as endpoint:
        for name, value in {
            "AWS_ENDPOINT_URL": endpoint,
            "AWS_ACCESS_KEY_ID": "dummy",
            "AWS_SECRET_ACCESS_KEY": "dummy",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "MOTO_S3_DEFAULT_MAX_KEYS": "4",
        }.items():
            monkeypatch.setenv(name, value)
        client = boto3.client("s3", endpoint_url=endpoint)
        client.create_bucket(Bucket="bucket")
        try:
            yield app, client
        finally:
            import_module("moto.s3.models").s3_backends.reset()  # It is shared by the process.


class Objects:
    """The files of a mock service, what it was asked, and how it is to fail."""

    def __init__(self, files):
        self.files, self.requests, self.bytes_sent = files, [], 0
        self.status_of = lambda request: None

    def __call__(self, request):
        from werkzeug import Response

        self.requests.append(request)
        if status := self.status_of(request):
            return Response(json.dumps({"error": {"message": "Not now"}}), status)
        found = self.answer(request)
        if found is None or not isinstance(found, bytes):
            return Response(json.dumps(found), 404 if found is None else 200)
        reply = Response(found)
        reply.add_etag()
        reply.make_conditional(request, accept_ranges=True, complete_length=len(found))
        self.bytes_sent += reply.content_length
        return reply

    def children(self, prefix):
        """The names directly below a prefix. Those of folders end in a slash."""
        below = (name.removeprefix(prefix) for name in self.files if name.startswith(prefix))
        return sorted({prefix + "".join(name.partition("/")[:2]) for name in below})


class _GoogleObjects(Objects):
    """The part of Cloud Storage's JSON API that reading needs. A page has two entries."""

    def answer(self, request):
        name = request.path.partition("/b/bucket/o")[2].removeprefix("/")
        if name:
            is_download = request.args.get("alt") == "media"
            return self.files.get(name) and (self.files[name] if is_download else self.item(name))
        names = self.children(request.args.get("prefix", ""))
        start = int(request.args.get("pageToken", 0))
        page = {
            "kind": "storage#objects",
            "items": [self.item(name) for name in names[start:][:2] if name in self.files],
            "prefixes": [name for name in names[start:][:2] if name not in self.files],
        }
        return page | ({"nextPageToken": str(start + 2)} if names[start + 2 :] else {})

    def item(self, name):
        content = self.files[name]
        stamp = str(zlib.crc32(content))
        return {"kind": "storage#object", "name": name, "size": len(content), "generation": stamp}


@contextmanager
def google_server(monkeypatch, files):
    """A mock of `gs://bucket`. The client is anonymous, and looks for no metadata server."""
    for name in ("GCSFS_NO_TELEMETRY", "NO_GCE_CHECK"):
        monkeypatch.setenv(name, "true")
    pytest.importorskip("gcsfs")
    with wsgi_server(objects := _GoogleObjects(files)) as url:
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", url)
        for protocol in ("gs", "gcs"):
            options = {"token": "anon", "endpoint_url": url}
            monkeypatch.setitem(fsspec.config.conf, protocol, options)
        yield objects


class _HubObjects(Objects):
    """The part of the Hugging Face hub's API that reading needs."""

    def answer(self, request):
        if "/resolve/main/" in request.path:
            return self.files.get(request.path.partition("/resolve/main/")[2])
        if "/tree/main" not in request.path:
            return {"id": "me/set"}
        folder = request.path.partition("/tree/main")[2].strip("/")
        return [
            {"path": name.rstrip("/"), "oid": "0", "size": len(self.files.get(name, ""))}
            | {"type": "file" if name in self.files else "directory"}
            for name in self.children(f"{folder}/".lstrip("/"))
        ]


@contextmanager
def hub_server(monkeypatch, files):
    """A mock of `hf://datasets/me/set`. The client knows no other address, and a dummy token."""
    constants = pytest.importorskip("huggingface_hub.constants")
    with wsgi_server(objects := _HubObjects(files)) as url:
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        template = url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setenv("HF_TOKEN", "dummy")
        yield objects
