"""Stand-ins for storage that is slow to answer: a mount, and an S3 server on loopback."""

import builtins
import logging
import multiprocessing
import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch


@contextmanager
def slow_mount(folder: Path, seconds: float) -> Iterator[None]:
    """Each `open` and `stat` of a path in the folder takes that much longer, also after a fork."""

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


class SlowS3:
    """moto's server in a process of its own. It counts its requests and the bytes that it sends."""

    def __init__(self, seconds: float) -> None:
        self._seconds, self._context = seconds, multiprocessing.get_context("fork")
        self.requests, self.bytes_sent = (self._context.Value("q", 0) for _ in range(2))

    @contextmanager
    def serving(self, folder: Path) -> Iterator[str]:
        """Yields the URL of a copy of the folder. Meanwhile, S3 clients reach only this server."""
        import fsspec
        from moto.server import create_backend_app
        from werkzeug.serving import make_server

        self._s3 = create_backend_app("s3")
        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        server = make_server("127.0.0.1", 0, self._answer, threaded=True)
        process = self._context.Process(target=server.serve_forever, daemon=True)
        process.start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        variables = dict.fromkeys(("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3"), endpoint)
        variables |= dict.fromkeys(("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"), "none")
        variables |= {"AWS_DEFAULT_REGION": "us-east-1", "no_proxy": "127.0.0.1"}
        try:
            # fsspec's own settings could name a real server.
            with patch.dict(os.environ, variables), patch.dict(fsspec.config.conf, clear=True):
                files = fsspec.filesystem("s3", skip_instance_cache=True)
                files.mkdir("bench")
                for file in folder.iterdir():
                    files.put_file(str(file), f"bench/{file.name}")
                yield "s3://bench"
        finally:
            process.kill()
            server.server_close()

    def _answer(self, request: Any, start_response: Any) -> Iterator[bytes]:
        time.sleep(self._seconds)
        with self.requests.get_lock():
            self.requests.value += 1
        for chunk in self._s3(request, start_response):
            with self.bytes_sent.get_lock():
                self.bytes_sent.value += len(chunk)
            yield chunk
