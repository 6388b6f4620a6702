"""A 16-bit checksum of an image file, which the dataset's index stores for each image.

The checksum reveals that a file was replaced by another of the same name and size.
"""

import zlib

# Only this many bytes of a file are checked, so that indexing a shard need not read all of it. They
# come from the middle, since images of one size tend to have equal headers and often equal borders.
_CHECKED_BYTES = 1 << 14


def checked_part(size: int) -> slice:
    """Return the bytes that the checksum covers: the middle of a file, or all of a small one."""
    start = max(0, size - _CHECKED_BYTES) // 2
    return slice(start, min(size, start + _CHECKED_BYTES))


def checksum(content: bytes) -> int:
    """Return a file's signed 16-bit checksum. `content` is the whole file or its `checked_part`."""
    return zlib.crc32(content[checked_part(len(content))]) % (1 << 16) - (1 << 15)
