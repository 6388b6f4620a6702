"""Writing to a terminal or a pipe that may be gone, with text that may hold anything."""

import os
import re
import sys
import threading
from typing import Literal

# All control characters but the tab and the line feed. A file's name may hold any of them.
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
# Set when a write finds no reader. One for the process, as its terminal is.
hung_up = threading.Event()


def printable(text: str) -> str:
    """With escapes in place of what a terminal would obey, and of bytes that are not UTF-8."""
    visible = _CONTROLS.sub(lambda match: f"\\x{ord(match[0]):02x}", text)
    return visible.encode(errors="backslashreplace").decode()


def duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:,.1f} h"


class Stream:
    """A standard stream whose writes never fail. Once one would, the rest go nowhere."""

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
        """Each write has done so."""


def discard_output(descriptor: int) -> None:
    """Also for what Python itself writes later, or its exit would fail with a status of its own."""
    with open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), descriptor)
    hung_up.set()
