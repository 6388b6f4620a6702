"""Telling a URL from a path, and keeping its secrets out of whatever is printed or stored."""

import os
import re
from pathlib import Path

_SCHEME = re.compile(r"([\w+.-]+::)*[a-zA-Z][\w+.-]*://")
# `Path` leaves one slash of the two. fsspec chains its schemes with `::`.
_START = re.compile(r"([\w+.-]+::)*[a-zA-Z][\w+.-]*:(/|$)")
# The second form is for a password with a bare `/`, `?` or `#`. Digits there are a port.
_LOGIN = r"(?<=[\w+.-]:/)(/?)([^{end}/?#]+|[^{end}/:\[]*:(?!\d+[/?])[^{end}]*)@"
_LOGIN_IN_TEXT, _LOGIN_IN_URL = (re.compile(_LOGIN.format(end=end)) for end in (r"\s", r"\n"))
_QUERY_IN_TEXT = re.compile(r"(?<=[\w+.-]:/)([^\s?]*)\?\S+?(?=[.,:;)'\"]*(?:\s|$))")


def is_url(path: str) -> bool:
    return "://" in path and _SCHEME.match(path) is not None


def public_location(path: str | Path) -> str:
    """An absolute path, or a URL without its secrets."""
    path = str(path).removeprefix("file://")
    return public_form(path) if is_url(path) else os.path.abspath(os.path.expanduser(path))


def looks_like_url(location: str | Path) -> bool:
    return _START.match(str(location)) is not None or "://" in str(location)


def without_secrets(text: str) -> str:
    """Each URL in `text` loses its user, its password and its query. The rest stays as it is."""
    return _QUERY_IN_TEXT.sub(r"\1", _LOGIN_IN_TEXT.sub(r"\1", text))


def public_form(url: str | Path) -> str:
    """The same for one whole URL, which may then hold spaces."""
    return _LOGIN_IN_URL.sub(r"\1", str(url)).partition("?")[0]


def login_of(url: str) -> str:
    """The `user:password` before its host, or nothing."""
    found = _LOGIN_IN_URL.search(url)
    return found[2] if found else ""
