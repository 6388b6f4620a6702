"""Writing to a terminal or a pipe that may be gone, with text that may hold anything."""

import os
import re
import sys
import threading
from typing import Literal

from mocofast.base.urls import without_secrets

# What ends a line, what a terminal obeys, and what turns text around. A name may hold any of them.
_CONTROLS = re.compile(r"[\x00-\x08\x0a-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")
# Set when a write finds no reader. One for the process, as its terminal is.
hung_up = threading.Event()


def printable(line: str) -> str:
    """One line, with no URL's secrets, and with escapes for controls and for bytes not in UTF-8."""
    visible = _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], without_secrets(line))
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
