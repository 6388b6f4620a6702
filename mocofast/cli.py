"""The command line: finding the command, and turning its outcome into output and a status."""

import errno
import json
import os
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout

from mocofast.arguments import Parser
from mocofast.commands import COMMANDS
from mocofast.commands.command import Command
from mocofast.errors import TrainingError, UsageError

FAILED, MISUSED, INTERRUPTED = 1, 2, 130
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
        for length in (2, 1):  # `bench audit` before `bench`.
            name = " ".join(words[:length])
            if name in COMMANDS:
                return _run(name, COMMANDS[name], words[length:])
        listing = "\n".join(f"  {name:<15}{command.help}" for name, command in COMMANDS.items())
        if not {"-h", "--help"} & set(words):
            raise UsageError(f"Choose a command (got {' '.join(words[:2])!r}):\n{listing}")
        print(f"usage: mocofast COMMAND [--help]\n\n{listing}")
        return 0
    except (UsageError, TrainingError, OSError) as error:
        print(f"mocofast: error: {error}", file=sys.stderr)
        misused = isinstance(error, UsageError) or getattr(error, "errno", 0) in _PATH_MISTAKES
        return MISUSED if misused else FAILED
    except KeyboardInterrupt:
        return INTERRUPTED


def _run(name: str, command: Command, words: list[str]) -> int:
    parser = Parser(name, command.help)
    command.declare(parser)
    parser.add_argument("--json", action="store_true", help="print one JSON object instead")
    arguments = parser.parse_args(words)
    if "preset" in arguments:
        arguments.config = parser.parse_config(words, arguments)
    from mocofast.engine.console import log_to_console  # Not before `--help`, which is instant.

    with redirect_stdout(sys.stderr), log_to_console():
        result = command.run(arguments)
    if os.environ.get("RANK", "0") == "0":
        # A file name that is not UTF-8 must not stop the report.
        text = result.text.encode(errors="backslashreplace").decode()
        print(json.dumps(result.values) if arguments.json else text)
    return result.status
