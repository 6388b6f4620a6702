"""Telling a URL from a path, and keeping its secrets out of whatever is printed or stored."""

import re
from pathlib import Path

# `Path` leaves one slash of the two. fsspec chains its schemes with `::`.
_START = re.compile(r"([\w+.-]+::)*[a-zA-Z][\w+.-]*:(/|$)")
# In running text. Passwords often hold a bare `@`, `/`, `?` or `#`.
_USER = re.compile(r"(?<=[\w+.-]:/)(/?)(?:[^\s/:]+|[^\s/:]*:(?!\d+/)\S*)@")
_QUERY = re.compile(r"(?<=[\w+.-]:/)([^\s?]*)\?(?=[^\s=/]+=)\S*?(?=[.,:;)'\"]*(?:\s|$))")


def looks_like_url(location: str | Path) -> bool:
    return _START.match(str(location)) is not None or "://" in str(location)


def without_secrets(text: str) -> str:
    """Each URL in `text` loses its user, its password and its query. The rest stays as it is."""
    return _QUERY.sub(r"\1", _USER.sub(r"\1", text))
