"""Pieces of remote files on the node's disk, which all of its workers, ranks and jobs share."""

import os
import shutil
from collections.abc import Callable
from contextlib import suppress

from mocofast.base.files import cache_folder, locked

_FULL_AFTER_EVICTING = 0.95  # The folder is then not scanned for every piece.


class NodeCache:
    def __init__(self, gigabytes: float) -> None:
        self.limit, self._home = int(gigabytes * 1e9), cache_folder() / "remote"
        self._pieces, self._ledger = self._home / "pieces", self._home / "bytes"

    def read(self, key: str, start: int, size: int) -> bytes | None:
        with suppress(OSError), open(self._pieces / key, "rb", buffering=0) as file:
            return os.pread(file.fileno(), size, start)
        return None

    def fill(self, key: str, fetch: Callable[[], bytes]) -> None:
        """Of all who ask for a piece at once, one fetches it."""
        file, partial = self._pieces / key, self._pieces / f"{key}.partial"
        with locked(self._home / "locks" / key[-3:]):
            if file.exists():
                return file.touch()  # Those that were asked for longest ago go first.
            data = fetch()
            with locked(self._ledger):
                self._make_room(len(data))
                partial.touch()
                os.truncate(partial, len(data))  # It counts from now on.
            with partial.open("r+b") as stream:
                stream.write(data)
                stream.flush()
                os.fdatasync(stream)
            with locked(self._ledger):  # A count in progress would miss it under both names.
                partial.replace(file)

    def _make_room(self, size: int) -> None:
        self._pieces.mkdir(exist_ok=True)
        used = int(self._ledger.read_text() or self.limit)
        # Checkpoints may go to the same disk.
        limit = min(self.limit, (used + shutil.disk_usage(self._pieces).free) // 2)
        if used + size > limit:
            found = ((file.stat(), file) for file in self._pieces.iterdir())
            pieces = [(stat.st_mtime_ns, stat.st_size, file) for stat, file in found]
            used = sum(length for _, length, _ in pieces)
            for _, length, file in sorted(pieces):
                if used + size <= _FULL_AFTER_EVICTING * limit:
                    break
                file.unlink(missing_ok=True)
                used -= length
        self._ledger.write_text(str(used + size))
