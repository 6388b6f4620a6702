"""Finding the user's own code that a config names, and running it only if it is trusted.

A config holds only a name: `import:MODULE:NAME` for importable code, or `python:NAME` for an object
that was passed from Python. The code is available only while the caller who passed or typed it is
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
    """Return whether `name` refers to the user's own code, and not to something built in."""
    return name.startswith(("import:", "python:"))


@contextmanager
def trusting(name: str | None, given: Any = None) -> Iterator[str | None]:
    """Allow a piece of the user's code to run during the block, and yield its name for the config.

    A `given` Python object is trusted under the name `python:NAME`. Without one, `name` is trusted
    if it starts with `import:`, so it must be a name that the user typed. Any other name is yielded
    unchanged, and nothing is trusted.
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
    """Return the user's object that `name` refers to, if an enclosing `trusting` block allows it.

    Otherwise raise a `UsageError` that tells the user to name it again with the command-line
    `flag`, or to pass it again as the Python `keyword` argument.
    """
    if name in _trusted:
        return _trusted[name]()
    if name.startswith("import:"):
        raise UsageError(
            f"This needs {name}, but code is never run just because a file names it. If you trust "
            f"that code, repeat it: {flag} {name}."
        )
    raise UsageError(
        f"This needs {name.removeprefix('python:')}, which came from Python. Pass it again: "
        f"mocofast.pretrain(config, {keyword}=...)."
    )


def imported(name: str) -> Any:
    """Import and return the object that `import:MODULE:NAME` names, or raise `UsageError`."""
    # Modules in the current folder can be imported, as under `python -m`, but installed packages
    # take precedence.
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        return resolve_name(name.removeprefix("import:"))
    except Exception as error:  # The user's code may raise anything.
        raise UsageError(f"{name} fails: {type(error).__name__}: {error}") from error
