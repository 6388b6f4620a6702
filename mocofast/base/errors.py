"""The errors that end a command with a message instead of a traceback."""

from mocofast.base.terminal import printable


class _PlainError(Exception):
    """Each argument is one line, so a name in it can neither forge another nor leak a secret."""

    def __init__(self, *lines: str) -> None:
        super().__init__(*map(printable, lines))

    def __str__(self) -> str:
        return "\n".join(self.args)


class UsageError(_PlainError):
    """Something that the user can put right. The message names the cause and the remedy."""


class TrainingError(_PlainError):
    """A run that started well cannot go on. Its checkpoints are whole."""


class StorageAway(TrainingError):
    """A whole dataset or run folder cannot be reached, which may pass."""
