"""Each kind of storage, asked once: a mounted file system, a web server, and fsspec's buckets."""

import glob
import hashlib
import os
import ssl
import stat
from abc import ABC, abstractmethod
from base64 import b64encode
from collections.abc import Iterator
from functools import lru_cache
from typing import IO, Any, NamedTuple
from urllib.error import HTTPError
from urllib.parse import quote, unquote_to_bytes
from urllib.request import HTTPSHandler, Request, build_opener

from mocofast.data.images.errors import UnreadableFile, UnusableImage, require_bytes
from mocofast.errors import UsageError
from mocofast.urls import login_of

FOLDER, UNKNOWN_SIZE = -1, 1 << 62  # As a version's size.
LARGE_READ = 1 << 23
_OPEN_SHARDS, _SILENCE_S = 256, 60
_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs"}


class Version(NamedTuple):
    """What tells a file from a changed one."""

    size: int
    modified_ns: int  # 0 behind a URL.
    tag: int  # Of a local file's change time and inode, or of an object's ETag.


def tag_of(*values: object) -> int:
    return int.from_bytes(hashlib.sha256(ascii(values).encode()).digest()[:7])


def skip(file: IO[bytes], count: int) -> None:
    if file.seekable():
        file.seek(count, os.SEEK_CUR)
        return
    while count and (skipped := file.read(min(count, LARGE_READ))):
        count -= len(skipped)


class Client(ABC):
    @abstractmethod
    def version(self, path: str) -> Version: ...

    @abstractmethod
    def open_at(self, path: str, start: int) -> IO[bytes]: ...

    @abstractmethod
    def read(self, path: str, start: int, size: int | None) -> bytes:
        """With no `size`, a whole image."""

    @abstractmethod
    def entries(self, folder: str) -> Iterator[tuple[str, bool | None]]:
        """Each name, and whether it is a folder. That is unknown of a dangling link."""

    @abstractmethod
    def glob(self, pattern: str) -> list[str]: ...


class _OpenShard:
    """It closes once no thread reads it any more."""

    number = -1

    def __init__(self, path: str) -> None:
        self.number = os.open(path, os.O_RDONLY | os.O_NONBLOCK)

    def __del__(self) -> None:
        if self.number >= 0:
            os.close(self.number)


class Local(Client):
    def __init__(self) -> None:
        self._open_shard = lru_cache(_OPEN_SHARDS)(_OpenShard)

    def version(self, path: str) -> Version:
        status = os.stat(path)
        size = FOLDER if stat.S_ISDIR(status.st_mode) else status.st_size
        return Version(size, status.st_mtime_ns, tag_of(status.st_ctime_ns, status.st_ino))

    def open_at(self, path: str, start: int) -> IO[bytes]:
        # Opening a named pipe would otherwise wait for ever.
        file = open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0)  # noqa: SIM115
        if not file.seekable():
            raise UnusableImage("not a regular file")
        file.seek(start)
        return file

    def read(self, path: str, start: int, size: int | None) -> bytes:
        try:
            if size is not None:
                shard = self._open_shard(path)
                return os.pread(shard.number, size, start)
            with self.open_at(path, 0) as file:
                return file.read(require_bytes(os.fstat(file.fileno()).st_size))
        except OSError as error:
            self._open_shard.cache_clear()  # They may be stale, or hide that their mount is gone.
            if os.path.islink(path) and not os.path.exists(path):
                raise UnreadableFile("a dangling link") from error
            raise

    def entries(self, folder: str) -> Iterator[tuple[str, bool | None]]:
        with os.scandir(folder) as scan:
            for entry in scan:
                is_dangling = entry.is_symlink() and not os.path.exists(entry)
                yield entry.name, None if is_dangling else entry.is_dir()

    def glob(self, pattern: str) -> list[str]:
        return glob.glob(pattern, recursive=True)


class Web(Client):
    """Unlike fsspec, urllib sends a signed query byte for byte, and tells the statuses apart."""

    def __init__(self, url: str) -> None:
        self._login, self._query = login_of(url), "".join(url.partition("?")[1:])
        self._opener = build_opener(HTTPSHandler(context=ssl.create_default_context()))

    def _get(self, path: str, start: int, last: int | str = "") -> Any:
        address = quote(os.fsencode(path), safe="%/:@!$&'()*+,;=[]") + self._query
        request = Request(address, headers={"Range": f"bytes={start}-{last}"})
        if self._login:
            basic = b64encode(unquote_to_bytes(self._login)).decode()
            request.add_unredirected_header("Authorization", f"Basic {basic}")
        try:
            response = self._opener.open(request, timeout=_SILENCE_S)
        except HTTPError as error:
            is_final = 400 <= error.code < 500 and error.code not in (408, 429)
            kind = PermissionError if is_final else ConnectionError
            raise kind(f"{error.code} {error.reason}") from None
        skip(response, 0 if response.status == 206 else start)  # A simple server starts at 0.
        return response

    def version(self, path: str) -> Version:
        with self._get(path, 0, 0) as response:  # A signed URL may not allow HEAD.
            header = response.headers.get
        size = header("Content-Range", header("Content-Length", "")).rpartition("/")[2]
        tag = tag_of(header("ETag") or header("Last-Modified"))
        return Version(int(size) if size.isdigit() else UNKNOWN_SIZE, 0, tag)

    def open_at(self, path: str, start: int) -> Any:
        return self._get(path, start)

    def read(self, path: str, start: int, size: int | None) -> bytes:
        with self._get(path, start, "" if size is None else start + size - 1) as response:
            require_bytes(size or response.length or 0)
            data: bytes = response.read(size)
            if response.length and len(data) != size:
                raise ConnectionError("the connection was cut")
        return data

    def entries(self, folder: str) -> Any:
        raise UsageError(
            f"A web server does not list {folder}. Give a pattern such as shard-{{000..127}}.tar, "
            "a list of URLs, or a folder that `mocofast data pack` wrote."
        )

    glob = entries  # type: ignore[assignment]


class Bucket(Client):
    """Any other URL that fsspec knows. It brings the credentials, and does not survive a fork."""

    def __init__(self, url: str) -> None:
        import fsspec  # It comes with torch.

        self._protocol = url.rpartition("::")[2].partition("://")[0]
        extra = _EXTRAS.get(self._protocol)
        if extra and ":" in login_of(url):
            raise UsageError(
                f"{url} takes no password. Its client reads keys from the environment."
            )
        options: dict[str, Any] = {"use_listings_cache": False, "skip_instance_cache": True}
        if extra == "s3":  # One attempt, so that a signal can end the wait for an outage.
            options["config_kwargs"] = {"retries": {"max_attempts": 0}, "max_pool_connections": 64}
        try:
            self._files = fsspec.url_to_fs(url, **options)[0]
        except (ImportError, ValueError) as error:
            remedy = f"pip install 'mocofast[{extra}]'" if extra else "Check the URL."
            raise UsageError(f"Cannot read {url}: {error}. {remedy}") from error
        self._files.retries = 1

    def version(self, path: str) -> Version:
        info = self._files.info(_inner(path))
        stamps = ("ETag", "etag", "generation", "blob_id", "mtime", "modify")
        size = FOLDER if info["type"] == "directory" else int(info["size"])
        return Version(size, 0, tag_of(*map(info.get, stamps)))

    def open_at(self, path: str, start: int) -> IO[bytes]:
        file: IO[bytes] = self._files.open(_inner(path), "rb", block_size=LARGE_READ)
        file.seek(start)
        return file

    def read(self, path: str, start: int, size: int | None) -> bytes:
        data = self._files.cat_file(_inner(path), start=start, end=size and start + size)
        require_bytes(len(data))
        return bytes(data)

    def entries(self, folder: str) -> Iterator[tuple[str, bool | None]]:
        for entry in self._files.ls(_inner(folder), detail=True):
            is_folder, name = entry["type"] == "directory", entry["name"].rstrip("/")
            if not folder.rstrip("/").endswith(name):  # A store may list the folder itself.
                yield name.rpartition("/")[2], is_folder

    def glob(self, pattern: str) -> list[str]:
        return [f"{self._protocol}://{path}" for path in self._files.glob(_inner(pattern))]


def _inner(path: str) -> str:
    """Without the layers of a chained URL, such as `simplecache::`."""
    return path.rpartition("::")[2]
