"""Files on a mounted file system or behind an fsspec URL, read so that a failure is retried."""

import glob
import io
import logging
import os
import time
from base64 import b64encode
from collections.abc import Callable, Iterator
from contextlib import suppress
from importlib import import_module
from types import ModuleType
from typing import Any, BinaryIO, NamedTuple, TypeVar, cast
from urllib.parse import unquote_to_bytes

from mocofast.data.readers.folder import is_hidden, walk
from mocofast.data.readers.kinds import is_url
from mocofast.data.readers.records import Listing, stamp_of
from mocofast.errors import UsageError
from mocofast.urls import login_of, public_form, without_secrets

log = logging.getLogger(__name__)
T = TypeVar("T")

PAUSES_S = (0.5, 1.0, 2.0, 4.0, 8.0, 16.0)  # Between the attempts at one read.
_ATTEMPTS_IF_REFUSED = 3
_SILENCE_S = 60
_REQUEST_BYTES = 1 << 23
_BUFFER_BYTES = 1 << 20
_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs", "http": "http", "https": "http"}


class Unreachable(UsageError):
    def __init__(self, what: str, cause: str, is_refusal: bool) -> None:
        super().__init__(
            f"Cannot read {what}: {cause}. Check its name, your access and the connection, "
            "then run the same command again."
        )
        self.what, self.cause, self.is_refusal = what, cause, is_refusal

    def __reduce__(self) -> tuple[type, tuple[str, str, bool]]:  # For its way out of a worker.
        return Unreachable, (self.what, self.cause, self.is_refusal)


class Version(NamedTuple):
    """What tells a file from a changed one."""

    size: int | None  # A web server may not say.
    stamp: str


def require(module: str, extra: str, purpose: str) -> ModuleType:
    try:
        return import_module(module)
    except ImportError as error:
        package = module.partition(".")[0]
        raise UsageError(f"{purpose} needs {package}: pip install 'mocofast[{extra}]'") from error


def patiently(action: Callable[[], T], what: str, was_there: bool = False) -> T:
    """Unless the file `was_there` a moment ago, "no such file" is most likely the user's typo."""
    attempt = 0
    while True:
        try:
            return action()
        except UsageError:
            raise
        except Exception as error:  # Each client library has its own kinds.
            attempt += 1
            cause = _cause(error)
            is_refusal = isinstance(error, FileNotFoundError | PermissionError)
            is_refusal |= "Credentials" in type(error).__name__
            if attempt > len(PAUSES_S) or (
                is_refusal and not was_there and attempt >= _ATTEMPTS_IF_REFUSED
            ):
                raise Unreachable(what, cause, is_refusal) from error
        log.warning(f"Cannot read {what}: {cause}. Trying again.")
        time.sleep(PAUSES_S[attempt - 1])


def _cause(error: BaseException) -> str:
    if isinstance(error, FileNotFoundError):  # fsspec gives only the path, also for HTTP's errors.
        return _cause(error.__cause__) if error.__cause__ else "no such file"
    cause = getattr(error, "strerror", None) or str(error) or type(error).__name__
    return without_secrets(cause).rstrip(".")


class LocalStorage:
    def __init__(self, source: str) -> None:
        self._source = source

    def path(self) -> str:
        return os.path.abspath(os.path.expanduser(self._source))

    def shown(self, path: str) -> str:
        return path

    def glob(self, pattern: str) -> list[str]:
        return glob.glob(pattern, recursive=True)

    def is_folder(self, path: str) -> bool:
        os.stat(path)  # Raises if it is missing.
        return os.path.isdir(path)

    def walk(self, folder: str, listing: Listing) -> Iterator[str]:
        return walk(folder, listing)

    def version(self, path: str) -> Version:
        return Version(os.stat(path).st_size, str(stamp_of(path)))

    def read(self, path: str) -> bytes:
        with open(path, "rb") as file:
            return file.read()

    def open_at(self, path: str, position: int) -> BinaryIO:
        file = open(path, "rb")  # noqa: SIM115
        file.seek(position)
        return file


class RemoteStorage:
    """A URL's password and signed query stay in here. The paths that it hands out have neither."""

    def __init__(self, url: str) -> None:
        self._protocol = url.rpartition("::")[2].partition("://")[0]
        self._is_web = self._protocol in ("http", "https")
        self._login, self._query = login_of(url), ""
        if set(self._login) & set("/?#"):
            raise UsageError(
                f"The password in {public_form(url)} holds one of / ? #. Write %2F, %3F and %23."
            )
        if ":" in self._login and self._protocol in ("s3", "s3a", "gs", "gcs"):
            raise UsageError(
                f"{public_form(url)} takes no password. Its client reads keys from the environment."
            )
        self._url = url
        if url.startswith(("http://", "https://")):
            self._url, self._query = public_form(url), "".join(url.partition("?")[1:])

    def _resolve(self) -> tuple[Any, str]:
        extra = _EXTRAS.get(self._protocol, "http")
        fsspec = require("fsspec.core", extra, "Reading a URL")
        options: dict[str, Any] = {"use_listings_cache": False}
        if self._is_web:
            # By default a request may last five minutes, however well it goes.
            aiohttp = require("aiohttp", extra, "Reading from a web server")
            limits = aiohttp.ClientTimeout(sock_connect=_SILENCE_S, sock_read=_SILENCE_S)
            options["client_kwargs"] = {"timeout": limits}
            if self._login:
                basic = b64encode(unquote_to_bytes(self._login)).decode()
                options["client_kwargs"]["headers"] = {"Authorization": f"Basic {basic}"}
        try:
            resolved: tuple[Any, str] = fsspec.url_to_fs(self._url, **options)
        except ImportError as error:
            hint = f" pip install 'mocofast[{extra}]'" if self._protocol in _EXTRAS else ""
            raise UsageError(f"Cannot read {self._url}: {error}.{hint}") from error
        except ValueError as error:
            raise UsageError(f"Cannot read {self._url}: {error}. Check the URL.") from error
        return resolved

    @property
    def _files(self) -> Any:
        """fsspec keeps one for each process, so a forked worker opens its own connections."""
        return self._resolve()[0]

    def path(self) -> str:
        return self._resolve()[1]

    def shown(self, path: str) -> str:
        return without_secrets(path if "://" in path else f"{self._protocol}://{path}")

    def glob(self, pattern: str) -> list[str]:
        return list(self._files.glob(pattern))

    def is_folder(self, path: str) -> bool:
        if self._is_web:
            return path.endswith("/")
        return bool(self._files.info(path)["type"] == "directory")

    def walk(self, folder: str, listing: Listing) -> Iterator[str]:
        """In the order of a local folder."""
        folder = folder.rstrip("/") + "/"
        found = patiently(lambda: self._files.ls(folder, detail=True), self.shown(folder))
        entries = {
            (entry["name"].removeprefix(folder).rstrip("/"), entry["type"] == "directory")
            for entry in found
            if entry["name"].startswith(folder)
        }
        for name, is_folder in sorted(entries):
            # A store may list the folder itself, and a web page links that only sort it.
            if not name or is_hidden(name) or name.startswith("?"):
                continue
            if is_folder:
                yield from (f"{name}/{inner}" for inner in self.walk(folder + name, listing))
            else:
                yield name

    def version(self, path: str) -> Version:
        info = self._files.info(path + self._query)
        stamps = ("ETag", "etag", "generation", "mtime", "Last-Modified")
        return Version(info["size"], next((str(info[key]) for key in stamps if key in info), ""))

    def read(self, path: str) -> bytes:
        return bytes(self._files.cat_file(path + self._query))

    def open_at(self, path: str, position: int) -> BinaryIO:
        if self._is_web:
            return self._open_web_at(path + self._query, position)
        file: BinaryIO = self._files.open(path, "rb", block_size=_REQUEST_BYTES)
        file.seek(position)
        return file

    def _open_web_at(self, url: str, position: int) -> BinaryIO:
        """One request for all the rest. A simple server ignores the range and starts at 0."""
        headers = {"Range": f"bytes={position}-", "Accept-Encoding": "identity"}
        file = self._files.open(url, "rb", block_size=0, headers=headers)
        unwanted = 0 if file.r.status == 206 else position
        try:
            while unwanted and (skipped := file.read(min(unwanted, _BUFFER_BYTES))):
                unwanted -= len(skipped)
        except Exception:
            file.close()
            raise
        return cast(BinaryIO, file)


Storage = LocalStorage | RemoteStorage


def storage_of(source: str) -> Storage:
    return RemoteStorage(source) if is_url(source) else LocalStorage(source)


def open_patiently(storage: Storage, path: str, version: Version) -> io.BufferedReader:
    """A file that goes on where it was, whenever its connection drops."""
    return io.BufferedReader(_Reconnecting(storage, path, version), _BUFFER_BYTES)


class _Reconnecting(io.RawIOBase):
    def __init__(self, storage: Storage, path: str, version: Version) -> None:
        self._storage, self._path, self._version = storage, path, version
        self._file: BinaryIO | None = None
        self._position = 0  # Where the next read starts.
        self._file_position = 0
        self._has_failed = False

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origin = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._version.size}
        if (start := origin[whence]) is None:
            raise UsageError(f"The server gives no size for {self._path}. Download it first.")
        self._position = max(0, start + offset)
        return self._position

    def readinto(self, buffer: Any) -> int:
        size = self._version.size
        if size is not None and self._position >= size:
            return 0
        shown = self._storage.shown(self._path)
        data = patiently(lambda: self._read(len(buffer)), shown, was_there=True)
        buffer[: len(data)] = data
        self._position = self._file_position = self._position + len(data)
        return len(data)

    def _read(self, most: int) -> bytes:
        try:
            if self._has_failed and self._storage.version(self._path) != self._version:
                raise UsageError(
                    f"{self._storage.shown(self._path)} changed while it was read. "
                    "Run the same command again."
                )
            data = self._positioned_file().read(most)
            if not data and self._version.size is not None:
                raise OSError("it ends before its stated size")
        except Exception:
            self._has_failed = True
            self._disconnect()
            raise
        self._has_failed = False
        return data

    def _positioned_file(self) -> BinaryIO:
        gap = self._position - self._file_position
        if self._file is not None and 0 <= gap <= _REQUEST_BYTES:
            # Reading on is cheaper than a new request.
            while gap and (skipped := self._file.read(gap)):
                gap -= len(skipped)
        else:
            self._disconnect()
            self._file = self._storage.open_at(self._path, self._position)
        return self._file

    def _disconnect(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            with suppress(Exception):  # Its connection may be broken.
                file.close()

    def close(self) -> None:
        self._disconnect()
        super().close()
