"""A cache of byte ranges ("pieces") of remote files, on the node's local disk.

All workers, ranks and jobs on the node share it.
"""

import os
import shutil
from collections.abc import Callable
from contextlib import suppress

from mocofast.base.files import cache_folder, locked

# Eviction shrinks the cache to this share of its limit, so that the folder need not be scanned for
# every new piece.
_FULL_AFTER_EVICTING = 0.95


class NodeCache:
    def __init__(self, gigabytes: float) -> None:
        self.limit, self._home = int(gigabytes * 1e9), cache_folder() / "remote"
        self._pieces, self._ledger = self._home / "pieces", self._home / "bytes"

    def read(self, key: str, start: int, size: int) -> bytes | None:
        with suppress(OSError), open(self._pieces / key, "rb", buffering=0) as file:
            return os.pread(file.fileno(), size, start)
        return None

    def fill(self, key: str, fetch: Callable[[], bytes]) -> None:
        """Store the result of `fetch()` under `key`, unless the cache already has that piece.

        If several threads or processes ask for the same piece at once, only one of them fetches it.
        """
        file, partial = self._pieces / key, self._pieces / f"{key}.partial"
        with locked(self._home / "locks" / key[-3:]):
            if file.exists():
                return file.touch()  # Eviction removes the least recently requested pieces first.
            data = fetch()
            with locked(self._ledger):
                self._make_room(len(data))
                partial.touch()
                # Sizing the partial file first makes it count towards the cache's limit.
                os.truncate(partial, len(data))
            with partial.open("r+b") as stream:
                stream.write(data)
                stream.flush()
                os.fdatasync(stream)
            # Without the lock, a concurrent scan of the folder could miss the file under both
            # names.
            with locked(self._ledger):
                partial.replace(file)

    def _make_room(self, size: int) -> None:
        self._pieces.mkdir(exist_ok=True)
        used = int(self._ledger.read_text() or self.limit)
        # Take at most half of the available space, since checkpoints may go to the same disk.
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
