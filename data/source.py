"""Telling a file that is gone from storage that is away."""

from contextlib import suppress

from mocofast.data.images.errors import UnreadableFile, UnusableImage
from mocofast.data.index.index import Index
from mocofast.errors import StorageAway


def read_unless_away(index: Index, sample: int) -> bytes:
    """An image is unusable only if it cannot be read while others can."""
    for _ in range(2):  # The storage may have come back just after the first attempt.
        try:
            return index.read(sample)
        except UnreadableFile as error:
            failure = error
        if not is_reachable(index):
            raise StorageAway(f"No file of {index.source} can be read ({failure}).")
    raise failure


def is_reachable(index: Index) -> bool:
    for sample in index.probed_samples():
        with suppress(UnusableImage):
            index.read(sample)
            return True
    return False
