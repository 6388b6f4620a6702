"""Deciding whether a file with a new ETag was replaced, or came from another server replica."""

import zlib
from collections.abc import Callable

from mocofast.data.checksums import checked_part
from mocofast.data.store.clients import Version


class Sighting:
    """A record of what one reader has seen of a file, used to detect that the file was replaced.

    It holds the file's version, and checksums from the first and the latest read. The replicas of a
    web server often give one file different ETags. On such a server, a new ETag means a new file
    only if the size differs, or if bytes that were read before have changed.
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
        """Return whether the file, whose current version is `now`, is still the one seen before.

        `read(start, size)` must return the file's current bytes. It is called to compare them with
        earlier reads when only a replica may have changed the version.
        """
        if (
            now not in self._known_versions
            and self._may_have_replicas
            and now.size == self.version.size
            and all(zlib.crc32(read(start, size)) == crc for start, size, crc in self._excerpts)
        ):
            self._known_versions.add(now)
        return now in self._known_versions
