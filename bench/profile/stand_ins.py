"""Stand-ins for the user's dataset that each remove one cost of reading it.

Timing a stand-in against the real dataset shows how large that cost is.
"""

import os
from collections.abc import Callable, Sequence
from contextlib import suppress

from mocofast.base.urls import is_url
from mocofast.data.index.index import Index
from mocofast.data.sampling.order import RUN_LENGTH
from mocofast.data.source import Runs
from mocofast.data.store.store import Piece


class InMemory(Index):
    """A stand-in dataset that never touches storage, but serves every sample from a few files.

    The files' bytes are held in memory, and are repeated to cover the whole dataset.
    """

    def __init__(self, index: Index, files: Sequence[bytes]) -> None:
        super().__init__(index.stored, index.place, index.file)
        self._files = files

    def read(self, sample: int, pieces: Sequence[Piece] = ()) -> bytes:
        return self._files[sample % len(self._files)]

    def reader(self, samples: Sequence[int], runs: Runs) -> Callable[[int], bytes]:
        return self.read


class FirstBytes(Index):
    """A stand-in dataset that reads one byte of each sample, to time the storage's latency alone.

    It makes the same opens and requests as the real dataset, but needs almost no bandwidth.
    """

    def __init__(self, index: Index) -> None:
        super().__init__(index.stored, index.place, index.file)

    def read(self, sample: int, pieces: Sequence[Piece] = ()) -> bytes:
        file, (_, span) = self.file_of(sample), self.locate(sample)
        if pieces:
            pieces[0].fetched.exception()  # This call waits until the prefetch has finished.
        elif span or is_url(file):
            self.place.store.read(file, span[1] if span else 0, 1)
        else:  # Open the file directly, since the store would keep it open as it does a shard.
            with suppress(OSError), open(os.open(file, os.O_RDONLY | os.O_NONBLOCK), "rb", 0) as it:
                it.read(1)
        return b""

    def _prefetch(self, run: int) -> list[Piece]:
        _, (shard, offset, _) = self.locate(run * RUN_LENGTH)
        return [self.place.store.prefetch(self.shards[shard], offset, offset + 1)]
