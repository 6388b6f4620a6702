"""Telling a file that was replaced from the same file on another replica of its server."""

import zlib
from collections.abc import Callable

from mocofast.data.checksums import checked_part
from mocofast.data.store.clients import Version


class Sighting:
    """What one reader has seen of a file: its version, and the first and the latest bytes read.

    The replicas of a web server often give one file different ETags. There, a new ETag means a
    new file only if the size differs, or if bytes that were read before are now different.
    """

    def __init__(self, version: Version, may_have_replicas: bool) -> None:
        self.version, self._may_have_replicas = version, may_have_replicas
        self._known_versions = {version}
        self._excerpts: list[tuple[int, int, int]] = []  # Each is a start, a size and a CRC.

    def remember(self, start: int, data: bytes) -> None:
        if self._may_have_replicas and data:
            excerpt = data[part := checked_part(len(data))]
            latest = start + part.start, len(excerpt), zlib.crc32(excerpt)
            self._excerpts = [*self._excerpts[:1], latest]

    def is_same_file(self, now: Version, read: Callable[[int, int], bytes]) -> bool:
        """`read(start, size)` returns the file's bytes as they are now."""
        if (
            now not in self._known_versions
            and self._may_have_replicas
            and now.size == self.version.size
            and all(zlib.crc32(read(start, size)) == crc for start, size, crc in self._excerpts)
        ):
            self._known_versions.add(now)
        return now in self._known_versions
