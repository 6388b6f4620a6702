"""The short checksum by which an index tells an image from another of the same name and size."""

import zlib

# Listing a shard then need not read all of it. The middle of a file is used, since images of one
# size tend to have equal headers, and often equal borders.
_CHECKED_BYTES = 1 << 14


def checked_part(size: int) -> slice:
    """Return the part of a file that its checksum covers. That is all of a small file."""
    start = max(0, size - _CHECKED_BYTES) // 2
    return slice(start, min(size, start + _CHECKED_BYTES))


def checksum(content: bytes) -> int:
    """Return a signed 16-bit number. `content` is a whole file, or only its `checked_part`."""
    return zlib.crc32(content[checked_part(len(content))]) % (1 << 16) - (1 << 15)
