"""Listing the images of a folder, a list file or tar shards, in an order that never varies."""

import os
import tarfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from mocofast.errors import UsageError

IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp"),
    *(".tif", ".tiff", ".gif", ".avif", ".ppm", ".pgm"),
)
_ARCHIVE_SUFFIXES = (".gz", ".tgz", ".xz", ".bz2", ".zst", ".zip")


@dataclass
class Listing:
    """`spans` has one (shard, offset, size) per name if the images lie in `shards`.

    `watched` maps each folder or file that the listing came from to its modification time.
    """

    names: list[str] = field(default_factory=list)
    labels: list[str] = field(default_factory=list)
    shards: list[str] = field(default_factory=list)
    spans: list[tuple[int, int, int]] = field(default_factory=list)
    watched: dict[str, int] = field(default_factory=dict)

    def watch(self, path: str | Path) -> None:
        self.watched[str(path)] = os.stat(path).st_mtime_ns


def list_images(path: Path) -> Listing:
    """Names and shards are relative to `path` if it is a folder, and else to its parent."""
    if path.is_dir():
        return _list_folder(path)
    if path.suffix.lower() == ".tar":
        return _list_shards(path.parent, [path.name], Listing())
    if path.suffix.lower() in _ARCHIVE_SUFFIXES:
        raise UsageError(f"{path} is compressed, so it cannot be read at random. Unpack it first.")
    if path.suffix.lower() in IMAGE_SUFFIXES:
        raise UsageError(f"{path} is a single image. Give the folder that holds your images.")
    return _list_text_file(path)


def _first_folder(name: str) -> str:
    folder, separator, _ = name.partition("/")
    return folder if separator else ""


def _list_folder(root: Path) -> Listing:
    listing = Listing()
    shards: list[str] = []
    for name in _walk(str(root), "", frozenset(), listing):
        if name.lower().endswith(IMAGE_SUFFIXES):
            listing.names.append(name)
        elif name.lower().endswith(".tar"):
            shards.append(name)
    # The majority decides: there may be a cover picture beside shards, or an archive beside images.
    if len(shards) >= len(listing.names):
        return _list_shards(root, shards, Listing(watched=listing.watched))
    listing.labels = [_first_folder(name) for name in listing.names]
    return listing


def _walk(folder: str, prefix: str, ancestors: frozenset[str], listing: Listing) -> Iterator[str]:
    real = os.path.realpath(folder)
    if real in ancestors:
        return
    listing.watch(folder)
    with os.scandir(folder) as scan:
        entries = sorted(scan, key=lambda entry: entry.name)
    for entry in entries:
        if entry.name.startswith(".") or entry.name == "lost+found":
            continue
        # Unlike `entry.is_dir`, `os.path.isdir` does not raise on a link to itself.
        if os.path.isdir(entry) if entry.is_symlink() else entry.is_dir():
            yield from _walk(entry.path, f"{prefix}{entry.name}/", ancestors | {real}, listing)
        else:
            yield prefix + entry.name


def _list_text_file(path: Path) -> Listing:
    listing = Listing()
    listing.watch(path)
    with path.open(encoding="utf-8-sig", errors="surrogateescape") as lines:
        for line in lines:
            if "\0" in line:
                raise UsageError(f"{path} is not UTF-8 text. Save it so, with one path a line.")
            if line.strip():
                listing.names.append(os.path.normpath(line.strip()))
    absolute = [os.path.normpath(os.path.join(path.parent, name)) for name in listing.names]
    listing.labels = _labels_below_shared_folder(absolute)
    return listing


def _labels_below_shared_folder(names: list[str]) -> list[str]:
    folders = {os.path.dirname(name) for name in names}
    shared = os.path.commonpath(folders) if folders else ""
    return [_first_folder(name[len(shared) :].lstrip("/")) for name in names]


def _list_shards(root: Path, shards: list[str], listing: Listing) -> Listing:
    """A sample's label is its WebDataset `.cls` member, or else its folder in the archive."""
    listing.shards = shards
    stated_labels: list[str | None] = []
    for number, shard in enumerate(shards):
        listing.watch(root / shard)
        try:
            stated_labels += _list_shard(root / shard, number, listing)
        except tarfile.TarError as error:
            raise UsageError(
                f"{root / shard} is not a whole, uncompressed tar file ({error}). "
                "Replace it or move it away."
            ) from error
    folders = _labels_below_shared_folder(listing.names)
    listing.labels = [
        stated or folder for stated, folder in zip(stated_labels, folders, strict=True)
    ]
    return listing


def _list_shard(path: Path, number: int, listing: Listing) -> list[str | None]:
    """Adds the shard's images to `listing`, and returns the `.cls` label of each, if it has one."""
    image_keys, labels = [], {}
    with tarfile.open(path, "r:") as archive:
        for member in archive:
            name = os.path.normpath(member.name).lstrip("/")
            is_hidden = any(part.startswith(".") for part in name.split("/"))
            if is_hidden or not member.isreg():
                continue
            # In WebDataset, a sample's members share their name up to its first dot.
            folder, base = os.path.split(name)
            key = folder, base.partition(".")[0]
            if name.lower().endswith(IMAGE_SUFFIXES):
                image_keys.append(key)
                listing.names.append(name)
                listing.spans.append((number, member.offset_data, member.size))
            elif name.endswith(".cls") and (content := archive.extractfile(member)):
                labels[key] = content.read().decode("utf-8-sig", "replace").strip()
    return [labels.get(key) for key in image_keys]
