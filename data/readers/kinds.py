"""Recognising a file's type (image, array, archive, parquet) from its name or its first bytes."""

import os
import re
from collections.abc import Iterable
from importlib import import_module
from types import ModuleType

from mocofast.base.errors import UsageError
from mocofast.data.labels.labels import SPLIT_NAMES

DICOM_SUFFIXES = (".dcm", ".dicom")
IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp"),
    *(".tif", ".tiff", ".gif", ".avif", ".ppm", ".pgm"),
    *(".heic", ".heif", *DICOM_SUFFIXES),
)
ARRAY_SUFFIX = ".npy"
ARCHIVE_SUFFIXES = (
    *(".tar", ".tar.gz", ".tgz", ".tar.xz", ".txz", ".tar.bz2", ".tbz2", ".tar.zst", ".zip"),
)
PARQUET_SUFFIXES = (".parquet", ".arrow")  # Hugging Face's `datasets` writes both.
METADATA_NAMES = ("metadata.csv", "metadata.jsonl")
PACKED_INDEX, UNFINISHED_PACK = "mocofast-index.pt", "mocofast-pack.lock"

_STARTS = {
    b"\x1f\x8b": "gzip",
    b"\xfd7zXZ": "xz",
    b"BZh": "bzip2",
    b"\x28\xb5\x2f\xfd": "zstd",
    b"PK\x03\x04": "zip",
    b"PAR1": "parquet",
    b"ARROW1": "arrow",
}
_ANNOTATION = re.compile(
    r"(masks?|seg|segmentations?|segmaps?|labels?|annotations?|gt|depths?|normals|alpha"
    r"|thumb|thumbnails?|panoptic|semantic|instances?)([_-]\w+)?",
    re.IGNORECASE,
)
_SPLIT = re.compile(rf"(?<![a-z])({SPLIT_NAMES})(?![a-z])")


def is_image(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES)


def is_array(name: str) -> bool:
    return name.lower().endswith(ARRAY_SUFFIX)


def are_the_images(files: int, others: int) -> bool:
    """Return whether arrays, or DICOMs with no suffix, are numerous enough to be the dataset.

    Their count, `files`, must be over ten times that of the `others`. Beside a similar number of
    pictures, arrays are features or masks, and DICOMs are the pictures' originals.
    """
    return files > 10 * others


def may_be_dicom(name: str) -> bool:
    """Return whether the name is typical of a scanner's DICOM: `IM0001`, `1.2.840.5.17` or `7.IMA`.

    A DICOMDIR is excluded. It has DICOM's signature too, but is only a table of contents.
    """
    suffix = os.path.splitext(name.lower())[1]
    is_unknown = not suffix[1:].isalpha() or suffix in (".ima", ".img", ".dic")
    return is_unknown and os.path.basename(name).upper() != "DICOMDIR"


def is_archive(name: str) -> bool:
    return name.lower().endswith(ARCHIVE_SUFFIXES)


def suffix_of(name: str) -> str:
    known = next((suffix for suffix in ARCHIVE_SUFFIXES if name.lower().endswith(suffix)), None)
    return known or os.path.splitext(name.lower())[1] or "without a suffix"


def folder_of(name: str) -> str:
    """Return the folder part of a path with its trailing slash, or "" if there is none."""
    return name[: name.rfind("/") + 1]


def format_of(start: bytes) -> str | None:
    """Return a file's archive, compression or table format from its first 512 bytes, or None."""
    # Test for tar first, since a tar starts with a file name, which could look like any signature.
    if start[257:262] == b"ustar":
        return "tar"
    return next((name for mark, name in _STARTS.items() if start.startswith(mark)), None)


def is_annotation(word: str) -> bool:
    """Return whether a word from a file name, such as `mask`, marks an annotation image."""
    return _ANNOTATION.fullmatch(word) is not None


def splits_among(names: Iterable[str]) -> list[str]:
    """Return the dataset splits, such as `train` and `test`, that occur in the file names.

    The result is empty unless there are at least two.
    """
    splits = sorted({word for name in names for word in _SPLIT.findall(name.lower())[-1:]})
    return splits if len(splits) > 1 else []


def require(module: str, extra: str) -> ModuleType:
    try:
        return import_module(module)
    except ImportError as error:
        raise UsageError(f"This file needs {module}: pip install 'mocofast[{extra}]'") from error
