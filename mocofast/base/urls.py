"""Telling URLs from paths, and removing credentials from URLs that are printed or stored."""

import os
import re
from pathlib import Path

_SCHEME = re.compile(r"([\w+.-]+::)*[a-zA-Z][\w+.-]*://")
# One slash is enough, because `Path` collapses `://` to `:/`. fsspec chains its schemes with `::`.
_START = re.compile(r"([\w+.-]+::)*[a-zA-Z][\w+.-]*:(/|$)")
_QUERY_IN_TEXT = re.compile(r"(?<=[\w+.-]:/)([^\s?]*)\?\S+?(?=[.,:;)'\"]*(?:\s|$))")


def _login_pattern(end: str) -> re.Pattern[str]:
    """Return a regex that matches the `user:password@` part of a URL.

    `end` lists, in regex syntax, the characters that end a URL and so cannot be in that part. A
    password may hold a bare `/`, `?` or `#`, so `name:123/rest` is ambiguous. The digits count as a
    port only if the name is an IP address or `localhost`, or if no `@host` follows them.
    """
    file_name = r"[\w.-]*\.(?i:jpe?g|png|webp|bmp|gif|tiff?|tar|txt|csv)\b"  # As in `a@2x.png`.
    host = rf"(?:[\w.-]+|\[[\w:]+\])(?::\d|/)|(?!{file_name})\w"
    path = rf"(?:(?!\?[\w.-]+=)[^{end}])*"  # A path ends where a query starts.
    port = rf"\d{{1,5}}(?=[/?])(?!{path}@(?:{host}))"
    address = r"(?:localhost|\d+\.\d+\.\d+\.\d+):\d+[/?]"
    odd_login = rf"(?!{address})[^{end}/:\[]*:(?!{port})[^{end}]*"
    # In `abfs://container@account`, what stands before the `@` is a part of the location.
    container = r"(?:(?<=abfs:/)|(?<=abfss:/)|(?<=wasb:/)|(?<=wasbs:/)|(?<=\baz:/))/?[\w$-]+@"
    return re.compile(rf"(?<=[\w+.-]:/)(?!{container})(/?)([^{end}/?#]+|{odd_login})@")


_LOGIN_IN_TEXT, _LOGIN_IN_URL = _login_pattern(r"\s"), _login_pattern(r"\n")


def is_url(path: str) -> bool:
    return "://" in path and _SCHEME.match(path) is not None


def public_location(path: str | Path) -> str:
    """Return a location that is safe to show: an absolute path, or a URL without its secrets."""
    path = str(path).removeprefix("file://")
    return public_form(path) if is_url(path) else os.path.abspath(os.path.expanduser(path))


def looks_like_url(location: str | Path) -> bool:
    """Return whether `location` seems meant as a URL, even if `Path` has collapsed its `//`."""
    return _START.match(str(location)) is not None or "://" in str(location)


def without_secrets(text: str) -> str:
    """Return `text` with the user, password and query removed from every URL in it."""
    return _QUERY_IN_TEXT.sub(r"\1", _LOGIN_IN_TEXT.sub(r"\1", text))


def public_form(url: str | Path) -> str:
    """Return `url` without its user, password and query.

    The whole argument is treated as a single URL, so it may contain spaces.
    """
    return _LOGIN_IN_URL.sub(r"\1", str(url)).partition("?")[0]


def login_of(url: str) -> str:
    """Return the `user:password` before the URL's host, or an empty string."""
    found = _LOGIN_IN_URL.search(url)
    return found[2] if found else ""
