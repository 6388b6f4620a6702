"""The `Store`, through which all local and remote dataset files are read.

It adds a URL's password and signed query to requests, so that no other code needs to hold them.
"""

import io
import os
import secrets
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import IO, Any, NamedTuple, TypeVar

from mocofast.base import outages
from mocofast.base.errors import StorageAway, UsageError
from mocofast.base.files import NO_ROOM
from mocofast.base.urls import is_url, login_of, public_form
from mocofast.data.images.errors import ShardRewritten, UnreadableFile, UnusableImage
from mocofast.data.spill import sorted_on_disk
from mocofast.data.store.cache import NodeCache
from mocofast.data.store.clients import (
    FOLDER,
    LARGE_READ,
    UNKNOWN_SIZE,
    Client,
    Local,
    Version,
    is_refusal,
    skip,
    tag_of,
)
from mocofast.data.store.sighting import Sighting

T = TypeVar("T")

NOTHING = Version(0, 0, 0)  # The version of a path that is missing or refused.
_FETCHES_AT_ONCE, _SECONDS_A_VERSION_HOLDS, _BUFFER_BYTES = 8, 10, 1 << 14


class Refused(UsageError):
    """Raised when the storage is reachable but does not give a file, as when it is missing."""


class Piece(NamedTuple):
    """A byte range of a file that is being prefetched in the background, in a single read."""

    path: str
    start: int
    end: int
    fetched: Future[None]


def _remote_client(url: str) -> Client:
    """Create the client for a URL: `Web` for HTTP and HTTPS, and otherwise an fsspec `Bucket`.

    The clients are imported here, so that reading local files needs none of their libraries.
    """
    if url.startswith(("http://", "https://")):
        from mocofast.data.store.web import Web

        return Web(url)
    from mocofast.data.store.buckets import bucket_at

    return bucket_at(url)


class Store:
    """A reader of local and remote files, with retries and a disk cache for remote data.

    Its methods take absolute paths, or URLs without a password or a signed query. It takes those
    secrets from the URLs that the user has `given`, and adds them to its requests.
    """

    def __init__(self, given: Iterable[str] = (), cache_gb: float = 0) -> None:
        self._given = {public_form(url): url for url in given if is_url(url)}
        for public, url in self._given.items():
            if set(login_of(url)) & set("/?#"):
                raise UsageError(
                    f"The password in {public} holds one of / ? #. Write %2F, %3F and %23. "
                    "If the URL has no password, write the @ in its path as %40."
                )
        self.cache, self._local = NodeCache(cache_gb), Local()
        self._sightings: dict[str, Sighting] = {}
        self._changed: set[str] = set()
        # This random tag goes to files whose server gives neither an ETag nor a time. It differs at
        # each start, so no later start trusts what was cached from such a file.
        self._own_tag = -1 - secrets.randbits(56)
        # The clients and the thread pool are kept per process ID, since neither connections nor
        # threads survive a fork.
        self._remote = cache(lambda url, pid: _remote_client(url))
        self._fetchers = cache(lambda pid: ThreadPoolExecutor(_FETCHES_AT_ONCE))
        self._recent_version = lru_cache(lambda path, period: self._version_now(path))

    def _client(self, path: str) -> Client:
        if not is_url(path):
            return self._local
        host = "/".join(path.split("/")[:3]) + "/"
        known = [public for public in self._given if f"{public}/".startswith(host)]
        nearest = max(known, key=lambda url: len(url) * path.startswith(url), default="")
        return self._remote(self._given.get(nearest, host), os.getpid())

    def _ask(self, path: str, question: Callable[[Client], T], was_there: bool = False) -> T:
        """Call `question` once with the client for `path`, and translate its errors.

        Raise `UnreadableFile` if a server refuses or a local read fails, and `StorageAway` for an
        outage. With `was_there`, the file was readable before, so a refusal counts as an outage
        too.
        """
        try:
            return question(self._client(path))
        except (UsageError, UnusableImage, StorageAway, MemoryError):
            raise
        except Exception as error:  # Each client library raises its own exception types.
            if getattr(error, "errno", None) in NO_ROOM:
                raise
            cause = _cause_of(error)
            # For a missing file, fsspec's message is only the path.
            cause = "no such file" if cause in path else cause
            if (is_refusal(error) or not is_url(path)) and not was_there:
                raise UnreadableFile(f"cannot read: {cause}") from None
            raise StorageAway(f"Cannot read {path}: {cause}.") from None

    def insist(self, path: str, question: Callable[[Client], T], was_there: bool = False) -> T:
        """Call `question` with the client for `path`, and retry for a while during an outage.

        Listing and packing use this, since they cannot go on without an answer. Raise `Refused` if
        the storage refuses, and `UsageError` if the outage lasts. With `was_there`, the file was
        readable before, so a refusal counts as an outage too.
        """
        ask = partial(self._ask, path, question, was_there)
        try:
            return outages.retrying(ask, outages.LISTING_S)
        except UnusableImage as error:
            cause = str(error).removeprefix("cannot read: ")
            raise Refused(f"Cannot read {path}: {cause}. Check its name and your access.") from None
        except StorageAway as error:
            raise UsageError(f"{error} Then run the same command again.") from None

    def version(self, path: str) -> Version:
        return self.insist(path, partial(self.version_from, path=path))

    def version_from(self, client: Client, path: str) -> Version:
        version = client.version(path)
        return version if version.shows_changes else version._replace(tag=self._own_tag)

    def sighting(self, path: str, version: Version) -> Sighting:
        return Sighting(version, self._client(path).may_have_replicas)

    def stamp(self, path: str) -> Version:
        """Return a version for detecting changes to any path, or `NOTHING` if the path is missing.

        The version of a glob pattern, or of a folder in a bucket, is a hash of the names in it.
        """
        with suppress(Refused):
            version = self.version(path)
            if version.size != FOLDER or not is_url(path):
                return version
            return Version(FOLDER, 0, tag_of(self.insist(path, lambda c: sorted(c.entries(path)))))
        return Version(FOLDER, 0, tag_of(self.glob(path))) if "*" in path else NOTHING

    def is_file(self, path: str) -> bool:
        with suppress(Refused):
            return self.version(path).size != FOLDER
        return False

    def entries(self, folder: str, scratch: Path) -> Iterator[tuple[str, bool | None]]:
        return self.insist(folder, lambda client: sorted_on_disk(client.entries(folder), scratch))

    def glob(self, pattern: str) -> list[str]:
        return sorted(self.insist(pattern, lambda client: client.glob(pattern)))

    def open(self, path: str, version: Version | None = None) -> io.BufferedReader:
        """Open a file as a stream that reconnects and resumes whenever its connection drops.

        Each time it connects, it checks that the file still has `version`, and otherwise the read
        fails. The default is the file's version at the time of this call.
        """
        file = _Reconnecting(self, path, version or self.version(path))
        return io.BufferedReader(file, _BUFFER_BYTES)

    def read(
        self, path: str, start: int = 0, size: int | None = None, pieces: Sequence[Piece] = ()
    ) -> bytes:
        """Read `size` bytes from the offset `start`, or the whole file if `size` is None.

        If one of the prefetched `pieces` covers these bytes, wait for it and read from the cache.
        Otherwise read from the storage.
        """
        for piece in pieces:
            if size and piece.path == path and piece.start <= start <= piece.end - size:
                # `exception()` waits for the prefetch, which is repeated if it met an outage. After
                # any other failure, such as a full cache, the direct read below takes over.
                if isinstance(piece.fetched.exception(), StorageAway):
                    self._fetch(path, piece.start, piece.end)
                key = self._key(path, piece.start, piece.end)
                if is_url(path) and (data := self.cache.read(key, start - piece.start, size)):
                    return data
        if path in self._changed:
            raise ShardRewritten
        ask = partial(self._ask, path, lambda client: client.read(path, start, size))
        return outages.retrying(ask, outages.HICCUP_S)

    def prefetch(self, path: str, start: int, end: int) -> Piece:
        self._client(path)  # Create the client first, or each thread would create its own.
        fetched = self._fetchers(os.getpid()).submit(self._fetch, path, start, end)
        return Piece(path, start, end, fetched)

    def _fetch(self, path: str, start: int, end: int) -> None:
        def download() -> bytes:
            data = self.read(path, start, end - start)
            (seen := self._sightings[path]).remember(start, data)
            if not seen.is_same_file(self._version_lately(path), partial(self.read, path)):
                self._changed.add(path)
                raise ShardRewritten
            return data

        if not is_url(path):
            self.read(path, start, end - start)  # This only warms the OS's page cache.
        elif 2 * (end - start) < self.cache.limit:
            if path not in self._sightings:
                self._sightings.setdefault(path, self.sighting(path, self._version_lately(path)))
            self.cache.fill(self._key(path, start, end), download)

    def _key(self, path: str, start: int, end: int) -> str:
        seen = self._sightings.get(path)
        return f"{tag_of(path, seen and seen.version):x}-{tag_of(path, start, end):x}"

    def _version_lately(self, path: str) -> Version:
        return self._recent_version(path, time.monotonic() // _SECONDS_A_VERSION_HOLDS)

    def _version_now(self, path: str) -> Version:
        ask = partial(self._ask, path, partial(self.version_from, path=path))
        return outages.retrying(ask, outages.HICCUP_S)


def _cause_of(error: Exception) -> str:
    """Return a one-line description of the error, preferring the operating system's own message.

    That message is also found if a library has wrapped the `OSError` in an error of its own.
    """
    words = getattr(error, "strerror", None) or getattr(error.__cause__, "strerror", None)
    return " ".join(str(words or error).split()).rstrip(".") or type(error).__name__


class _Reconnecting(io.RawIOBase):
    def __init__(self, store: Store, path: str, version: Version) -> None:
        self._file: IO[bytes] | None = None
        self._store, self._path, self._version = store, path, version
        self._seen = store.sighting(path, self._version)
        self._position = self._file_position = 0

    def readable(self) -> bool:
        return True

    seekable = readable

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origin = (0, self._position, self._version.size)[whence]
        if origin == UNKNOWN_SIZE:
            raise UsageError(f"The server gives no size for {self._path}. Download it first.")
        self._position = max(0, origin + offset)
        return self._position

    def readinto(self, buffer: Any) -> int:
        if self._position >= self._version.size:
            return 0
        read = partial(self._read, len(buffer))
        data = self._store.insist(self._path, read, was_there=self._file_position > 0)
        buffer[: len(data)] = data
        self._position = self._file_position = self._position + len(data)
        return len(data)

    def _read(self, most: int, client: Client) -> bytes:
        file, self._file = self._file, None  # The stream is put back only if this read succeeds.
        gap = self._position - self._file_position
        if file is None or not (file.seekable() or 0 <= gap <= LARGE_READ):
            now = self._store.version_from(client, self._path)
            if not self._seen.is_same_file(now, partial(client.read, self._path)):
                raise UsageError(f"{self._path} changed while it was read. Run the command again.")
            file, gap = client.open_at(self._path, self._position), 0
        skip(file, gap)
        data = file.read(most)
        if not data and self._version.size != UNKNOWN_SIZE:
            raise ConnectionError("it ends before its stated size")
        self._seen.remember(self._position, data)
        self._file = file
        return data

    def close(self) -> None:
        if self._file:
            self._file.close()
        super().close()
