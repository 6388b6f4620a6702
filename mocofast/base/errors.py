"""The errors that end a command with a message instead of a traceback."""

from mocofast.base.terminal import printable


class _PlainError(Exception):
    """The base class of errors that are shown as a plain message, with one line for each argument.

    Control characters are escaped and URL credentials removed, so that a file name in a message can
    neither fake an extra line nor leak a secret.
    """

    def __init__(self, *lines: str) -> None:
        super().__init__(*map(printable, lines))

    def __str__(self) -> str:
        return "\n".join(self.args)


class UsageError(_PlainError):
    """An error that the user can put right. The message names the cause and the remedy."""


class TrainingError(_PlainError):
    """An error that stops a run after it has started well. The run's checkpoints stay intact."""


class StorageAway(TrainingError):
    """An error raised when a whole dataset or run folder is unreachable, perhaps temporarily."""
