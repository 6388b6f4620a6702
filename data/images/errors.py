"""The exceptions for a file that cannot be used as an image, and checks that raise them."""

from importlib import import_module
from types import ModuleType

# The size limit of one image, in bytes. It allows 100 megapixels of uncompressed float RGB.
MOST_FILE_BYTES = 1_500_000_000
# Phrases used in error messages. The check before a run looks for them, to recognise a problem that
# affects the whole dataset.
NEEDS_AN_EXTRA = "which needs: pip install"
NEEDS_A_DATASET = "give mocofast.pretrain a Dataset that returns one image at a time (docs/own.md)"


class UnusableImage(Exception):
    """Raised when a file cannot be used as an image. The exception's message says why."""


class UnreadableFile(UnusableImage):
    """Raised when the storage fails to deliver a file. The failure may be temporary."""


class ShardRewritten(UnreadableFile):
    def __init__(self, reason: str = "its shard was cut or rewritten after it was indexed") -> None:
        super().__init__(reason)


def library_for(kind: str, module: str, extra: str) -> ModuleType:
    """Import the optional `module` that files of this `kind` need, or name the extra to install."""
    try:
        return import_module(module)
    except ImportError as error:
        raise UnusableImage(f"it is {kind}, {NEEDS_AN_EXTRA} 'mocofast[{extra}]'") from error


def require_bytes(size: int) -> int:
    if size > MOST_FILE_BYTES:
        raise UnusableImage("larger than 1.5 GB")
    return size


def require_size(width: int, height: int, max_pixels: int) -> None:
    if width * height > max_pixels:
        raise UnusableImage(f"{width} x {height} is over data.max_pixels ({max_pixels:,})")


# Signatures that tell the user what an undecodable file really is. Each entry is an offset, the
# lower-cased bytes found there, and a description.
_SIGNATURES = (
    (0, b"version https://git-lfs", "a Git LFS pointer, which `git lfs pull` replaces"),
    (0, b"/annex/objects/", "a git-annex pointer, which `git annex get` replaces"),
    (0, (b"<!doctype html", b"<html"), "a web page"),
    (0, (b"<?xml", b"<svg"), "XML or SVG"),
    (0, b"\xff\xd8", "a JPEG of 12 bits, or with a broken header"),
    (0, b"\x89png", "a PNG with a broken header"),
    (4, (b"ftyphei", b"ftyphev"), "a HEIC with a broken header"),
    (0, b"%pdf", "a PDF"),
    (0, (b"\xff\x0a", b"\0\0\0\x0cjxl "), "JPEG XL"),
    (0, (b"\xffO\xffQ".lower(), b"\0\0\0\x0cjp  "), "JPEG 2000"),
    (257, b"ustar", "a tar file"),
)


def not_an_image(data: bytes) -> UnusableImage:
    start = data[:512].lower()
    for offset, signatures, kind in _SIGNATURES:
        if start.startswith(signatures, offset):
            return UnusableImage(f"not an image that can be decoded: it is {kind}")
    return UnusableImage("not an image")
