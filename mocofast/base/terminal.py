"""Safe console output: escaping untrusted text, and surviving a closed terminal or pipe."""

import os
import re
import sys
import threading
from typing import Literal

from mocofast.base.urls import without_secrets

# Line breaks, terminal control codes, and characters that change the direction of text. A file name
# may hold any of them.
_CONTROLS = re.compile(r"[\x00-\x08\x0a-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")
# Set when a write finds that the terminal or pipe is gone. The whole process shares this event.
hung_up = threading.Event()


def printable(line: str) -> str:
    """Return the text as a single line that is safe to print.

    URLs lose their credentials and queries. Control characters, and bytes that are not valid UTF-8,
    are replaced by backslash escapes.
    """
    visible = _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], without_secrets(line))
    return visible.encode(errors="backslashreplace").decode()


def duration(seconds: float) -> str:
    """Format a number of seconds for display, such as "45 s", "12 min" or "3.5 h"."""
    if seconds < 100:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:,.1f} h"


class Stream:
    """A wrapper of stdout or stderr whose writes never raise `OSError`.

    After a write has failed, as it does on a closed pipe, all later output is discarded.
    """

    def __init__(self, name: Literal["stdout", "stderr"]) -> None:
        self._name = name

    def __getattr__(self, attribute: str) -> object:
        return getattr(getattr(sys, self._name), attribute)

    def write(self, text: str) -> None:
        stream = getattr(sys, self._name)
        try:
            stream.write(text)
            stream.flush()
        except OSError:
            discard_output(stream.fileno())

    def flush(self) -> None:
        """Do nothing, since `write` has already flushed."""


def discard_output(descriptor: int) -> None:
    """Redirect a file descriptor whose reader is gone to the null device, and set `hung_up`.

    The redirection also covers what Python itself writes later. Otherwise its final flush would
    fail and change the exit status.
    """
    with open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), descriptor)
    hung_up.set()
