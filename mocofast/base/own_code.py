"""The user's code that a config names: `import:MODULE:NAME`, or `python:NAME` for an object.

A config only holds the name. The code is available while the caller who passed or typed it is
inside `trusting`, so a name that comes from a checkpoint alone never runs anything.
"""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from pkgutil import resolve_name
from typing import Any

from mocofast.base.errors import UsageError

_trusted: dict[str, Callable[[], Any]] = {}


def is_own(name: str) -> bool:
    return name.startswith(("import:", "python:"))


@contextmanager
def trusting(name: str | None, given: Any = None) -> Iterator[str | None]:
    """Trust a `given` object, or else a `name` that the user typed. Yields the name for the config.

    Any name that is no `import:` passes through.
    """
    before = dict(_trusted)
    if given is not None:
        name = f"python:{getattr(given, '__name__', type(given).__name__)}"
        _trusted[name] = lambda: given
    elif name and name.startswith("import:"):
        _trusted.setdefault(name, cache(partial(imported, name)))
    try:
        yield name
    finally:
        _trusted.clear()
        _trusted.update(before)


def is_trusted(name: str) -> bool:
    return name in _trusted


def trusted(name: str, flag: str, keyword: str) -> Any:
    """Return the object of that name. The error says which `flag` or `keyword` would allow it."""
    if name in _trusted:
        return _trusted[name]()
    if name.startswith("import:"):
        raise UsageError(
            f"This needs {name}, and no code is run because a file names it. If you trust that "
            f"code, repeat it: {flag} {name}."
        )
    raise UsageError(
        f"This needs {name.removeprefix('python:')}, which came from Python. Pass it again: "
        f"mocofast.pretrain(config, {keyword}=...)."
    )


def imported(name: str) -> Any:
    if os.getcwd() not in sys.path:  # As under `python -m`, but after the installed packages.
        sys.path.append(os.getcwd())
    try:
        return resolve_name(name.removeprefix("import:"))
    except Exception as error:  # The user's code may raise anything.
        raise UsageError(f"{name} fails: {type(error).__name__}: {error}") from error
