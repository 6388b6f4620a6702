"""Real servers on loopback, which can be made to misbehave."""

import os
import re
import threading
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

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
def web_server(folder):
    """Python's own file server, with ranges. Its class attributes make it misbehave."""

    class Handler(SimpleHTTPRequestHandler):
        knows_ranges, drops, status_of = True, 0, staticmethod(lambda path: None)
        requests, sent = [], []

        def do_GET(self):
            self.requests.append(self.path)
            if status := self.status_of(self.path):
                return self.send_error(status)
            path = self.translate_path(self.path)
            if not (self.knows_ranges and os.path.isfile(path)):
                return super().do_GET()
            with open(path, "rb") as file:
                whole = file.read()
            start, last = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers["Range"]).groups()
            part = whole[int(start) : int(last or len(whole)) + 1]
            self.send_response(206)
            self.send_header("Content-Length", len(part))
            self.send_header("Content-Range", f"bytes {start}-{last}/{len(whole)}")
            self.send_header("ETag", os.stat(path).st_mtime_ns)
            self.end_headers()
            self.send(part)

        def copyfile(self, source, target):
            self.send(source.read())

        def send(self, content):
            Handler.drops -= len(content) > 1000
            self.sent.append(len(content))
            self.wfile.write(content[:1000] if Handler.drops >= 0 else content)

        def log_message(self, *args):
            pass

    with serving(Server(("127.0.0.1", 0), partial(Handler, directory=folder))) as Handler.url:
        yield Handler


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
        yield app, client
