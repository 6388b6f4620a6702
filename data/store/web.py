"""The client for HTTP and HTTPS, which reads byte ranges over urllib3's pooled connections."""

import io
import os
import re
import ssl
import string
import time
from base64 import b64encode
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache, partial
from typing import Any
from urllib.parse import SplitResult, quote, unquote_to_bytes, urljoin, urlsplit
from urllib.request import getproxies, proxy_bypass

import urllib3
from urllib3 import BaseHTTPResponse
from urllib3.connection import HTTPConnection, HTTPSConnection
from urllib3.exceptions import HTTPError, InvalidHeader

from mocofast.base import outages
from mocofast.base.errors import UsageError
from mocofast.base.urls import login_of, public_form
from mocofast.data.images.errors import require_bytes
from mocofast.data.store.clients import (
    CONNECTIONS,
    UNKNOWN_SIZE,
    Client,
    StatusError,
    Version,
    is_refusal,
    skip,
    version_of_object,
)

_SILENCE_S, _MOST_REDIRECTS = 60, 10
_MOST_AT_ONCE = 1 << 25
_WORTH_DRAINING = 1 << 16  # Reading this many bytes costs less than opening a new connection.
_CONTENT_RANGE = re.compile(r"bytes (\d+)-\d*/(\d+|\*)", re.IGNORECASE)
_PARTIAL_CONTENT, _PAST_THE_END = 206, 416
_TARGET = "mocofast-target"  # A header that is removed before sending: see `_Connection`.


class Web(Client):
    """A storage client that reads files from a web server with HTTP range requests.

    Each method makes one attempt. The `Store` retries, so that a signal can interrupt the wait.
    """

    may_have_replicas = True

    def __init__(self, url: str, credentials: Mapping[str, str] | None = None) -> None:
        """Set up a client that sends the login and the query of `url` with its requests.

        `credentials` are extra HTTP headers, with lower-case names. Like the login, they are not
        passed on when a redirect leads to another server.
        """
        self._credentials = {**(credentials or {}), **_basic_login("authorization", url)}
        self._query = quote(os.fsencode("".join(url.partition("?")[1:])), string.punctuation)
        self._pools_for = cache(partial(_pools_for, tls=ssl.create_default_context()))
        self._not_before = 0.0  # The end of the pause that the server last asked for.

    def version(self, path: str) -> Version:
        # Request the first byte with GET, since a signed URL may not allow HEAD.
        with _Download(partial(self._get, path), 0, 1) as download:
            header = download.reply.headers.get
            return version_of_object(download.size, header("ETag") or header("Last-Modified"))

    def open_at(self, path: str, start: int) -> Any:
        return _Download(partial(self._get, path), start, UNKNOWN_SIZE)

    def read(self, path: str, start: int, size: int | None) -> bytes:
        end = UNKNOWN_SIZE if size is None else start + size
        with _Download(partial(self._get, path), start, end) as download:
            require_bytes(size or (0 if download.size == UNKNOWN_SIZE else download.size))
            return b"".join(iter(partial(download.read, _MOST_AT_ONCE), b""))

    def entries(self, folder: str) -> Any:
        raise UsageError(
            f"A web server does not list {folder}. Give a pattern such as shard-{{000..127}}.tar, "
            "a list of URLs, or a folder that `mocofast data pack` wrote."
        )

    glob = entries  # type: ignore[assignment]

    def _get(self, path: str, byte_range: str) -> BaseHTTPResponse:
        """Send a GET request for a byte range, and return the reply with its body still unread.

        Raise if the reply is not a success, or if the server's `Retry-After` pause still lasts.
        """
        if time.monotonic() < self._not_before:
            raise self._asked_to_wait(path, "the server is busy")
        reply = self._follow_redirects(path, byte_range)
        if reply.status < 300:
            return reply
        _release(reply)
        error = StatusError(reply.status, reply.reason)
        with suppress(InvalidHeader):
            if not is_refusal(error) and (seconds := urllib3.Retry().get_retry_after(reply)):
                self._not_before = time.monotonic() + min(seconds, outages.OUTAGE_S)
                raise self._asked_to_wait(path, str(error))
        raise error

    def _asked_to_wait(self, path: str, cause: str) -> outages.AskedToWait:
        outage = outages.AskedToWait(f"Cannot read {path}: {cause}, and it asks for a pause.")
        outage.not_before = self._not_before
        return outage

    def _follow_redirects(self, path: str, byte_range: str) -> BaseHTTPResponse:
        """Send a GET request for a byte range, follow any redirects, and return the final reply.

        urllib3 could follow them itself, but would send every hop through the first hop's proxy.
        """
        scheme, _, rest = path.partition("://")
        host, _, name = rest.partition("/")
        quoted = quote(os.fsencode(name), safe="%/:@!$&'()*+,;=[]")
        first = address = urlsplit(f"{scheme}://{host}/{quoted}{self._query}")
        for _hop in range(_MOST_REDIRECTS):
            origin = f"{address.scheme}://{address.netloc.rpartition('@')[2]}"
            target = address.path.removeprefix("/") + (address.query and f"?{address.query}")
            headers = {"Range": byte_range, _TARGET: target}
            headers.update(self._credentials if _is_same_server(first, address) else {})
            reply = self._pools_for(origin).urlopen(
                "GET",
                f"{origin}/",
                headers=headers,
                redirect=False,
                retries=False,
                preload_content=False,
                decode_content=False,
            )
            if not (location := reply.get_redirect_location()):
                return reply
            _release(reply)
            location = quote(location, string.punctuation, encoding="latin-1")
            address = urlsplit(urljoin(address.geturl(), location))
            if address.scheme not in ("http", "https"):
                break
        raise PermissionError("its redirects lead to no file on a web server")


class _Download(io.RawIOBase):
    """A stream of a web file's bytes from `start` to `end`, or to the file's end if that is first.

    A server may send the whole file, or only a part of the range (RFC 9110, 15.3.7). The stream
    skips any bytes before the range, and requests missing ones again.
    """

    reply: BaseHTTPResponse

    def __init__(self, get: Callable[[str], BaseHTTPResponse], start: int, end: int) -> None:
        self._get, self._position, self._end = get, start, end
        self.size = self._request()

    def _request(self) -> int:
        """Request the part of the range that is still unread, and return the whole file's size."""
        last = "" if self._end == UNKNOWN_SIZE else self._end - 1
        reply: Any = self._get(f"bytes={self._position}-{last}")
        self.reply, self._requested_from = reply, self._position
        if reply.status != _PARTIAL_CONTENT:
            size = UNKNOWN_SIZE if reply.length_remaining is None else reply.length_remaining
            skip(reply, self._position)
            return size
        stated = _CONTENT_RANGE.fullmatch(reply.headers.get("Content-Range", "").strip())
        if not stated or int(stated[1]) > self._position:
            raise ConnectionError("the reply's Content-Range is not the range that was asked for")
        skip(reply, self._position - int(stated[1]))
        return UNKNOWN_SIZE if stated[2] == "*" else int(stated[2])

    def read(self, most: int = _MOST_AT_ONCE) -> bytes:
        """Return at most `most` bytes. The result is empty only at the end of the range."""
        most = min(most, min(self._end, self.size) - self._position)
        if most <= 0:
            return b""
        data = self.reply.read(most)
        if not data and self.reply.status == _PARTIAL_CONTENT and self._request_the_rest():
            return self.read(most)
        self._position += len(data)
        return data

    def _request_the_rest(self) -> bool:
        """Request the rest of the range after a partial reply. Return False if the file ended."""
        if self._position == self._requested_from:
            raise ConnectionError("the reply holds none of the bytes that were asked for")
        try:
            size = self._request()
        except StatusError as error:
            if error.status == _PAST_THE_END and self.size == UNKNOWN_SIZE:
                return False
            raise
        if size != self.size:
            raise ConnectionError("it changed while it was read")
        return True

    def close(self) -> None:
        if not self.closed and hasattr(self, "reply"):
            _release(self.reply)
        super().close()


def _release(reply: BaseHTTPResponse) -> None:
    """Return the reply's connection to its pool, first reading the rest of a short body.

    The connection stays open for reuse only if the body was read to its end.
    """
    if (reply.length_remaining or 0) <= _WORTH_DRAINING:
        with suppress(HTTPError):
            reply.read(_WORTH_DRAINING)
    reply.close()
    reply.release_conn()


def _is_same_server(first: SplitResult, other: SplitResult) -> bool:
    """Return whether two URLs name the same server, so that `other` may get the login of `first`.

    An upgrade from HTTP to HTTPS on the default ports counts as the same server.
    """
    ports = {"http": 80, "https": 443}
    was, now = ((each.scheme, each.port or ports.get(each.scheme)) for each in (first, other))
    is_upgrade = (was, now) == tuple(ports.items())
    return first.hostname == other.hostname and (was == now or is_upgrade)


def _basic_login(header: str, url: str) -> dict[str, str]:
    login = unquote_to_bytes(login_of(url))
    return {header: f"Basic {b64encode(login).decode()}"} if login else {}


def _pools_for(origin: str, tls: ssl.SSLContext) -> urllib3.PoolManager:
    """Return the connection pools for one server, using any proxy that the environment sets."""
    scheme, _, host = origin.partition("://")
    options: dict[str, Any] = {"maxsize": CONNECTIONS, "timeout": _SILENCE_S, "ssl_context": tls}
    pools = urllib3.PoolManager(**options)
    if (proxy := getproxies().get(scheme)) and not proxy_bypass(host):
        proxy = proxy if "://" in proxy else f"http://{proxy}"
        login = _basic_login("Proxy-Authorization", proxy)
        pools = urllib3.ProxyManager(public_form(proxy), proxy_headers=login, **options)
    pools.pool_classes_by_scheme = {"http": _Pool, "https": _SecurePool}
    return pools


class _Connection(HTTPConnection):
    """An HTTP connection that takes the path and query from the `_TARGET` header, and not the URL.

    They are then sent unchanged. In a URL, urllib3 would rewrite their percent-escapes, which
    breaks a signature over the exact bytes. It would also quote the signature in its log and in its
    errors.
    """

    def request(self, method: str, url: str, *, headers: Any, **options: Any) -> None:  # type: ignore[override]
        headers = dict(headers)
        super().request(method, url + headers.pop(_TARGET), headers=headers, **options)


class _SecureConnection(_Connection, HTTPSConnection):
    pass


class _Pool(urllib3.HTTPConnectionPool):
    ConnectionCls = _Connection  # type: ignore[assignment]


class _SecurePool(urllib3.HTTPSConnectionPool):
    ConnectionCls = _SecureConnection  # type: ignore[assignment]
