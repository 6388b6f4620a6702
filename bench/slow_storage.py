"""Simulated high-latency storage for benchmarks: a slow mount, and local HTTP and S3 servers."""

import builtins
import multiprocessing
import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any
from unittest.mock import patch


@contextmanager
def slow_mount(folder: Path, seconds: float) -> Iterator[None]:
    """Delay each `open` and `stat` of a path under `folder` by `seconds`, during the block.

    The delay also applies in processes that are forked inside the block.
    """

    def delayed(function: Callable[..., Any]) -> Callable[..., Any]:
        def call(path: Any, *args: Any, **options: Any) -> Any:
            if str(path).startswith(str(folder)):
                time.sleep(seconds)
            return function(path, *args, **options)

        return call

    with ExitStack() as stack:
        for module, name in (os, "open"), (os, "stat"), (os, "lstat"), (builtins, "open"):
            stack.enter_context(patch.object(module, name, delayed(getattr(module, name))))
        yield


class SlowServer:
    """A local HTTP or S3 server that delays each request by `seconds`.

    It runs in its own process, and counts its connections, requests and sent bytes.
    """

    def __init__(self, seconds: float) -> None:
        self.seconds, self._context = seconds, multiprocessing.get_context("fork")
        self.connections, self.requests, self.bytes_sent = (
            self._context.Value("q", 0) for _ in range(3)
        )

    @contextmanager
    def as_web(self, folder: Path) -> Iterator[str]:
        """Serve `folder` over HTTP for the duration of the block, and yield its URL."""
        from werkzeug.utils import send_from_directory

        def files(request: dict[str, Any], start_response: Any) -> Any:
            reply = send_from_directory(folder, request["PATH_INFO"].lstrip("/"), request)
            return reply(request, start_response)

        with self._serving(files) as url:
            yield url

    @contextmanager
    def as_s3(self, folder: Path) -> Iterator[str]:
        """Serve a copy of `folder` from a mock S3 server during the block, and yield its URL.

        Inside the block, S3 clients are configured to reach only this server.
        """
        import fsspec
        from moto.server import create_backend_app

        with self._serving(create_backend_app("s3")) as endpoint:
            variables = dict.fromkeys(("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3"), endpoint)
            variables |= dict.fromkeys(("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"), "none")
            variables |= {"AWS_DEFAULT_REGION": "us-east-1", "AWS_EC2_METADATA_DISABLED": "true"}
            # fsspec's own settings could name a real server.
            with patch.dict(os.environ, variables), patch.dict(fsspec.config.conf, clear=True):
                files = fsspec.filesystem("s3", skip_instance_cache=True)
                files.mkdir("bench")
                for file in folder.iterdir():
                    files.put_file(str(file), f"bench/{file.name}")
                yield "s3://bench"

    @contextmanager
    def _serving(self, app: Any) -> Iterator[str]:
        with _Server(("127.0.0.1", 0), partial(_Handler, self, app)) as server:
            process = self._context.Process(target=server.serve_forever, daemon=True)
            process.start()
            try:
                with patch.dict(os.environ, no_proxy="127.0.0.1"):
                    yield f"http://127.0.0.1:{server.server_port}"
            finally:
                process.kill()


class _Server(ThreadingHTTPServer):
    request_queue_size = 128


class _Handler(BaseHTTPRequestHandler):
    """An HTTP request handler that runs a WSGI application after a delay, and counts the traffic.

    It keeps connections alive, whereas werkzeug's own server would close each after one request.
    """

    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def __init__(self, counts: SlowServer, app: Any, *connection: Any) -> None:
        self._counts, self._app = counts, app
        _add(counts.connections, 1)
        with suppress(ConnectionError):  # A loader's workers are killed in the middle of a read.
            super().__init__(*connection)

    def _answer(self) -> None:
        from werkzeug.test import Client

        time.sleep(self._counts.seconds)
        _add(self._counts.requests, 1)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        reply = Client(self._app).open(
            self.path, method=self.command, headers=self.headers.items(), data=body, buffered=True
        )
        content = reply.get_data()
        self.send_response_only(reply.status_code)
        for name, value in ({"Content-Length": len(content)} | dict(reply.headers)).items():
            self.send_header(name, str(value))
        self.end_headers()
        _add(self._counts.bytes_sent, len(content))
        self.wfile.write(content)

    do_GET = do_HEAD = do_PUT = do_POST = _answer


def _add(counter: Any, amount: int) -> None:
    with counter.get_lock():
        counter.value += amount
