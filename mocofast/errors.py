"""The errors that end a command with a message instead of a traceback."""


class UsageError(Exception):
    """Something that the user can put right. The message names the cause and the remedy."""


class TrainingError(Exception):
    """A run that started well cannot go on. Its checkpoints are whole."""


class StorageAway(TrainingError):
    """A whole dataset or run folder cannot be reached, which may pass."""
