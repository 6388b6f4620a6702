"""The command line's entry point, which runs a command, prints its result and sets the status."""

import errno
import json
import os
import re
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stdout
from types import FrameType

from jsonargparse import Namespace

from mocofast import __version__
from mocofast.arguments import Parser
from mocofast.base.errors import TrainingError, UsageError
from mocofast.base.files import NO_ROOM
from mocofast.base.outputs import local_path
from mocofast.base.own_code import trusting
from mocofast.base.signals import handling
from mocofast.base.terminal import Stream, printable
from mocofast.base.urls import without_secrets
from mocofast.commands import COMMANDS
from mocofast.commands.command import Command, Result

FAILED, MISUSED, INTERRUPTED = 1, 2, 130
_JSON_STRING = re.compile(r'"(?:[^"\\]|\\.)*"')
_PATH_MISTAKES = (
    errno.ENOENT,
    errno.ENOTDIR,
    errno.EISDIR,
    errno.EEXIST,
    errno.EACCES,
    errno.EROFS,
)


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    try:
        for length in (2, 1):  # Two-word names come first, or `bench` would hide `bench audit`.
            name = " ".join(words[:length])
            if name in COMMANDS:
                return _run(name, COMMANDS[name], words[length:])
        if words == ["--version"]:
            print(f"mocofast {__version__}")
            return 0
        listing = [f"  {name:<15}{command.help}" for name, command in COMMANDS.items()]
        if not {"-h", "--help"} & set(words):
            raise UsageError(f"Choose a command (got {' '.join(words[:2])!r}):", *listing)
        print("usage: mocofast COMMAND [--help], or mocofast --version", "", *listing, sep="\n")
        return 0
    except (UsageError, TrainingError, OSError) as error:
        message = _explained(error) if isinstance(error, OSError) else error
        print(f"mocofast: error: {message}", file=Stream("stderr"))
        misused = isinstance(error, UsageError) or getattr(error, "errno", 0) in _PATH_MISTAKES
        return MISUSED if misused else FAILED
    except KeyboardInterrupt:
        return INTERRUPTED


def _explained(error: OSError) -> str:
    if error.errno not in NO_ROOM:
        return printable(str(error))
    file = error.filename or "a file in --out, in the cache or in the temporary folder"
    return printable(
        f"Cannot write {file}: {error.strerror}. Make room, and run the command again."
    )


@contextmanager
def _exit_on_termination() -> Iterator[None]:
    """Turn SIGTERM and SIGHUP into `SystemExit`, so that a command removes its unfinished files.

    Training installs its own handlers, and saves a checkpoint instead.
    """

    def leave(number: int, _: FrameType | None) -> None:
        raise SystemExit(128 + number)

    with handling((signal.SIGTERM, signal.SIGHUP), leave):
        yield


@contextmanager
def _trusting(arguments: Namespace) -> Iterator[None]:
    """Allow the code of each `import:` name that the user gave to be run inside the block.

    The user gives such a name in a flag or in a config file. One that is only stored in a
    checkpoint is not allowed.
    """
    named = arguments.config.named if "preset" in arguments else {}
    arch = arguments.get("arch") or named.get("model.arch", "")
    with ExitStack() as stack:
        for key in "moco.mechanism", "augment.transform", "model.teacher", "model.teacher_arch":
            stack.enter_context(trusting(named.get(key)))
        if arch.startswith("import:"):
            from mocofast.engine.models.own import own_backbone

            stack.enter_context(own_backbone(arch))
        yield


def _run(name: str, command: Command, words: list[str]) -> int:
    parser = Parser(name, command.help)
    command.declare(parser)
    parser.add_argument(
        "--json", action="store_true", help="print the result as one JSON object, not as text"
    )
    arguments = parser.parse_args(words)
    local_path(arguments.get("out") or "")  # A URL is refused even if `--out` is ignored.
    if "preset" in arguments:
        arguments.config_files = arguments.config or []
        arguments.config = parser.parse_config(words, arguments)
    from mocofast.base.console import log_to_console  # A late import keeps `--help` instant.

    with (
        redirect_stdout(sys.stderr),
        log_to_console(),
        _exit_on_termination(),
        _trusting(arguments),
    ):
        result = command.run(arguments)
    if os.environ.get("RANK", "0") == "0":
        print(_as_json(result) if arguments.json else _as_text(result), file=Stream("stdout"))
    return result.status


def _as_json(result: Result) -> str:
    def public(string: re.Match[str]) -> str:
        return json.dumps(without_secrets(json.loads(string[0])))

    return _JSON_STRING.sub(public, json.dumps(result.values))


def _as_text(result: Result) -> str:
    lines = result.text.split("\n") if isinstance(result.text, str) else result.text
    return "\n".join(map(printable, lines))
