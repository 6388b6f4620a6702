"""Clients for the URLs that fsspec knows: S3, Google Cloud Storage, the Hugging Face hub and more.

A read makes one attempt, and the `Store` retries it, so that a signal can interrupt the wait during
an outage. A listing keeps its library's own retries, because only those can repeat a single failed
page of a long listing.
"""

import inspect
import re
import threading
from collections.abc import Iterator
from fnmatch import fnmatchcase
from functools import cached_property, partial
from typing import IO, Any

import fsspec
from fsspec.utils import glob_translate

from mocofast.base.errors import UsageError
from mocofast.base.urls import login_of, public_form
from mocofast.data.images.errors import require_bytes
from mocofast.data.store.clients import (
    CONNECTIONS,
    FOLDER,
    LARGE_READ,
    Client,
    Version,
    version_of_object,
)

_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs"}
# The fields of fsspec's file information that change when an object is replaced.
_STAMPS = ("ETag", "etag", "generation", "blob_id", "mtime", "modify")


class Bucket(Client):
    """A storage client that reads through fsspec, whose libraries find the credentials themselves.

    Neither the client nor its connections survive a fork, so each process needs its own.
    """

    def __init__(self, url: str) -> None:
        self._url, self._extra = url, _EXTRAS.get(_inner(url).partition("://")[0])
        if self._extra and ":" in login_of(url):
            raise UsageError(
                f"{url} takes no password. Its client reads keys from the environment."
            )
        self._files = self._connect_for_reading()

    def _connect(self, **options: Any) -> Any:
        options |= {"use_listings_cache": False, "skip_instance_cache": True}
        try:
            return fsspec.url_to_fs(self._url, **options)[0]
        except (ImportError, ValueError) as error:
            remedy = f"pip install 'mocofast[{self._extra}]'" if self._extra else "Check the URL."
            raise UsageError(f"Cannot read {self._url}: {error}. {remedy}") from error

    def _connect_for_reading(self) -> Any:
        return self._connect()

    @cached_property
    def _lister(self) -> Any:
        return self._connect()

    def version(self, path: str) -> Version:
        info = self._files.info(_inner(path))
        size = FOLDER if info["type"] == "directory" else int(info["size"])
        return version_of_object(size, *map(info.get, _STAMPS))

    def open_at(self, path: str, start: int) -> IO[bytes]:
        file: IO[bytes] = self._files.open(_inner(path), "rb", block_size=LARGE_READ)
        file.seek(start)
        return file

    def read(self, path: str, start: int, size: int | None) -> bytes:
        data = self._files.cat_file(_inner(path), start=start, end=size and start + size)
        require_bytes(len(data))
        return bytes(data)

    def entries(self, folder: str) -> Iterator[tuple[str, bool | None]]:
        itself = self._lister._strip_protocol(_inner(folder)).strip("/")
        for entry in self._lister.ls(_inner(folder), detail=True):
            # Some object stores list the folder itself among its entries.
            if (name := entry["name"].strip("/")) != itself:
                yield name.rpartition("/")[2], entry["type"] == "directory"

    def glob(self, pattern: str) -> list[str]:
        """Return the URLs that match `pattern`, and raise if a folder cannot be listed.

        fsspec's own `glob` is not used, because it would silently leave out such a folder.
        """
        root = re.split(r"[*?[]", pattern)[0].rpartition("/")[0] + "/"
        below_root = pattern.removeprefix(root)
        matches, parts = re.compile(glob_translate(below_root)).match, below_root.split("/")

        def search(folder: str) -> Iterator[str]:
            depth = folder.count("/")
            for name, is_folder in self.entries(root + folder):
                if matches(folder + name) or (is_folder and matches(f"{folder}{name}/")):
                    yield root + folder + name
                if is_folder and (
                    "**" in parts[: depth + 1]
                    or (any(parts[depth + 1 :]) and fnmatchcase(name, parts[depth]))
                ):
                    yield from search(f"{folder}{name}/")

        return list(search(""))


class S3(Bucket):
    def _connect_for_reading(self) -> Any:
        # botocore and s3fs each have retries of their own. Both are turned off, since the `Store`
        # retries.
        botocore = {"retries": {"max_attempts": 0}, "max_pool_connections": CONNECTIONS}
        files = self._connect(config_kwargs=botocore)
        files.retries = 1
        return files


class GoogleStorage(Bucket):
    def _connect_for_reading(self) -> Any:
        # gcsfs's retries take over 30 seconds, and no setting turns them off. They are added by a
        # decorator, so the method is unwrapped.
        files = self._connect()
        files._request = partial(inspect.unwrap(type(files)._request), files)
        return files


class Hub(Bucket):
    """A storage client for the Hugging Face hub, which reads file contents over plain HTTP.

    The hub's library only lists a repository and gives each file's URL. Its own reads are avoided,
    because they fetch at least 5 MB and never notice that a file was replaced.
    """

    def __init__(self, url: str) -> None:
        super().__init__(url)
        from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

        from mocofast.data.store.web import Web

        self._web = Web(self._files.endpoint, build_hf_headers(token=self._files.token))
        # Without this lock, every thread would list the file's folder.
        self._one_lookup = threading.Lock()

    def _address(self, path: str) -> str:
        with self._one_lookup:
            return public_form(self._files.url(path))

    def version(self, path: str) -> Version:
        with self._one_lookup:
            listed = super().version(path)
        return listed if listed.size == FOLDER else self._web.version(self._address(path))

    def open_at(self, path: str, start: int) -> Any:
        return self._web.open_at(self._address(path), start)

    def read(self, path: str, start: int, size: int | None) -> bytes:
        return self._web.read(self._address(path), start, size)


def bucket_at(url: str) -> Bucket:
    kinds = {"s3": S3, "s3a": S3, "gs": GoogleStorage, "gcs": GoogleStorage, "hf": Hub}
    return kinds.get(url.partition("://")[0], Bucket)(url)


def _inner(path: str) -> str:
    """Return the URL without the outer layers of a chain, such as `simplecache::`."""
    return path.rpartition("::")[2]
