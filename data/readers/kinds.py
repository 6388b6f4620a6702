"""What a name says about a file, and which files can only come in through `data pack`."""

import os
import re
import shlex
from collections.abc import Iterable
from pathlib import Path

from mocofast.errors import UsageError
from mocofast.urls import public_form

IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp"),
    *(".tif", ".tiff", ".gif", ".avif", ".ppm", ".pgm"),
)
COMPRESSED_SUFFIXES = (
    *(".tar.gz", ".tgz", ".tar.xz", ".txz", ".tar.bz2", ".tbz2", ".tar.zst", ".zip"),
)
ARCHIVE_SUFFIXES = (".tar", *COMPRESSED_SUFFIXES)
PARQUET_SUFFIXES = (".parquet", ".arrow")  # Hugging Face's `datasets` writes both.
PACKED_INDEX, UNFINISHED_PACK = "mocofast-index.pt", "mocofast-pack.lock"
MOST_FILE_BYTES = 1_500_000_000  # Of one image. Above 100 megapixels of uncompressed float RGB.
TOO_LARGE = f"larger than {MOST_FILE_BYTES / 1e9} GB"
COMPRESSION_STARTS = {
    b"\x1f\x8b": "gzip",
    b"\xfd7zXZ": "xz",
    b"BZh": "bzip2",
    b"\x28\xb5\x2f\xfd": "zstd",
    b"PK\x03\x04": "zip",
}

_ANNOTATION = re.compile(
    r"(masks?|seg|segmentations?|segmaps?|labels?|annotations?|gt|depths?|normals|alpha"
    r"|thumb|thumbnails?|panoptic|semantic|instances?)([_-]\w+)?",
    re.IGNORECASE,
)
_SPLIT = re.compile(r"(?<![a-z])(train|training|val|valid|validation|test|testing)(?![a-z])")


class NeedsPacking(UsageError):
    def __init__(self, path: str | Path, what: str) -> None:
        path = public_form(path) if is_url(str(path)) else path
        super().__init__(
            f"{path} {what}, so it cannot be read at random. Write it as shards, and use those: "
            f"mocofast data pack {shlex.quote(str(path))} --out SHARDS"
        )


def is_url(path: str) -> bool:
    return re.match(r"([\w+.-]+::)*[a-zA-Z][\w+.-]*://", path) is not None


def is_pattern(path: str) -> bool:
    return re.search(r"\*|\{[^{}]*(\.\.|,)[^{}]*\}", path) is not None


def is_image(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES)


def suffix_of(name: str) -> str:
    name = name.lower()
    known = next((suffix for suffix in COMPRESSED_SUFFIXES if name.endswith(suffix)), None)
    return known or os.path.splitext(name)[1] or "without a suffix"


def is_plain_tar(name: str) -> bool:
    return name.lower().endswith(".tar")


def stem_of(name: str) -> str:
    suffix = suffix_of(name)
    return name[: -len(suffix)] if name.lower().endswith(suffix) else name


def compression_of(start: bytes) -> str | None:
    """From a file's first 512 bytes."""
    if start[257:262] == b"ustar":  # A plain tar starts with a name, which may be anything.
        return None
    return next((name for mark, name in COMPRESSION_STARTS.items() if start.startswith(mark)), None)


def is_annotation(word: str) -> bool:
    """Whether a part of a name, such as `mask`, marks a picture that describes another."""
    return _ANNOTATION.fullmatch(word) is not None


def splits_among(names: Iterable[str]) -> list[str]:
    """Such as `train` and `test`, if the names fall into more than one."""
    last_words = (_SPLIT.findall(name.lower())[-1:] for name in names)
    splits = sorted({word for found in last_words for word in found})
    return splits if len(splits) > 1 else []
