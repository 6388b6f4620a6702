"""Writing a pack's tar shards in two stages: first the images, and at the end the tar headers.

A sample's number, its class's number and even whether it is a mask are known only once the whole
source has been seen. So each image is first written to a "draft" shard, after a gap for its label
and its header. Each draft has a "receipt", a JSON file that lists what the draft holds.
"""

import json
import os
import shutil
import tarfile
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import chain, count, takewhile
from pathlib import Path
from tarfile import BLOCKSIZE
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mocofast.base.console import track
from mocofast.base.files import atomic_write
from mocofast.data.checksums import checksum
from mocofast.data.images.arrays import NPY_START
from mocofast.data.images.dicom import DICOM_HEADER_BYTES, is_dicom
from mocofast.data.images.errors import UnreadableFile, UnusableImage
from mocofast.data.images.metadata import JPEG_START, PNG_START
from mocofast.data.index.index import Index
from mocofast.data.pack.convert import Converter
from mocofast.data.pack.parts import Item, Part
from mocofast.data.parallel.workers import map_in_threads
from mocofast.data.readers.kinds import is_image
from mocofast.data.readers.records import Listing
from mocofast.data.readers.samples import Member
from mocofast.data.store.clients import tag_of

# The gap before each image: a block each for its label's tar header, its label and its own header.
ROOM = 3 * BLOCKSIZE
_UNDELIVERED = "undelivered"  # This file marks a part with images that could not be read.


def padded(size: int) -> int:
    return size + -size % BLOCKSIZE


def read_receipt(draft: Path) -> Any:
    """Load the JSON file beside a draft shard, which lists the items that were written to it.

    Each entry is a pair: the item's member with its span, and either None or, for an unusable item,
    its path and the reason. The receipt named `end` holds a summary of the whole part instead.
    """
    return json.loads(draft.with_suffix(".json").read_bytes())


def drafts_in(folder: Path) -> list[Path]:
    drafts = (folder / f"{number}.tar" for number in count())
    return list(takewhile(lambda tar: tar.exists() and tar.with_suffix(".json").exists(), drafts))


def members_in(folder: Path, problems: dict[tuple[int, ...], list[str]]) -> Iterator[Member]:
    """Yield the members (images and label files) of all draft shards in `folder`.

    Each span starts with its draft's number. Each unusable member's path and reason are also added
    to `problems`, under its span.
    """
    for number, draft in enumerate(drafts_in(folder)):
        for (name, archives, labels, place), problem in read_receipt(draft):
            if problem:
                problems[number, *place] = problem
            yield Member(name, tuple(archives), labels, (number, *place))


@dataclass(frozen=True)
class DraftWriter:
    work: Path
    converter: Converter
    shard_size: int
    # Threads that convert images, for when there are fewer parts than workers. Pillow releases the
    # GIL.
    threads: int
    shows_progress: bool

    def write(self, part: Part, listing: Listing) -> Path:
        """Write a part's images as draft shards, and return the folder that holds the drafts.

        If an earlier attempt was interrupted, continue after the drafts that it completed. If the
        storage failed to deliver some images in that attempt, write the part again.
        """
        folder = self.work / f"{tag_of(part.identity()):x}"
        if (folder / _UNDELIVERED).exists():
            shutil.rmtree(folder)
        elif (folder / "end.json").exists():
            return folder
        drafts = drafts_in(folder)
        items = part.items(listing, skip=sum(len(read_receipt(draft)) for draft in drafts))
        items = track(items, "packing", shown=self.shows_progress)
        results: Iterator[tuple[Item, UnusableImage | None]] = map(self._converted, items)
        if self.threads > 1:
            results = map_in_threads(self._converted, items, self.threads)
        for number, first in enumerate(results, start=len(drafts)):
            self._write_draft(folder / f"{number}.tar", chain([first], results))
        _write_json(folder / "end.json", {"findings": (listing.ignored, listing.doubt)})
        return folder

    def _converted(self, item: Item) -> tuple[Item, UnusableImage | None]:
        """Return the item with its image converted, and the error if it is unusable, or else None.

        An unusable file is still packed, so that every sample keeps its number.
        """
        if isinstance(item.content, UnusableImage):
            return item._replace(content=b""), item.content
        try:
            content = None if item.content is None else self.converter.convert(item.content)
        except UnusableImage as error:
            return item, error
        return item._replace(content=content), None

    def _write_draft(
        self, draft: Path, results: Iterator[tuple[Item, UnusableImage | None]]
    ) -> None:
        """Write up to `shard_size` images from `results` as one draft shard, with a JSON receipt.

        Mark the part if the storage failed to deliver any of those images.
        """
        rows, images, is_sound = [], 0, True
        with atomic_write(draft) as stream:
            for (member, content, path), error in results:
                if isinstance(content, bytes):
                    span = stream.tell() + ROOM, len(content), checksum(content)
                    member = member._replace(span=span)
                    stream.write(bytes(ROOM) + content.ljust(padded(len(content)), b"\0"))
                    images += 1
                rows.append((member, (path, str(error)) if error else None))
                is_sound &= not isinstance(error, UnreadableFile)
                if images == self.shard_size:
                    break
        if not is_sound:
            draft.with_name(_UNDELIVERED).touch()
        _write_json(draft.with_suffix(".json"), rows)


def _write_json(file: Path, value: object) -> None:
    with atomic_write(file) as stream:
        stream.write(json.dumps(value).encode())


def finish_shard(index: Index, draft: Path, first: int, offsets: NDArray[np.int64]) -> None:
    """Turn a draft into a valid tar shard by writing each image's label and tar headers.

    `first` is the number of the shard's first sample, and `offsets` are its images' positions in
    the draft. The draft is changed in place, unless non-samples such as masks lie before a sample.
    In that case the samples are copied to the shard's own file.
    """
    samples = range(first, first + len(offsets))
    is_in_place = index.locate(samples[-1])[1][1] == offsets[-1]
    with ExitStack() as stack:
        source = stack.enter_context(draft.open("r+b"))
        target = source if is_in_place else stack.enter_context(open(index.file_of(first), "wb"))
        for sample, old_offset in zip(samples, offsets, strict=True):
            name, (_, offset, size) = index.locate(sample)
            # In place, only the file's signature is needed, and DICOM's is the longest.
            length = DICOM_HEADER_BYTES if is_in_place else padded(size)
            content = os.pread(source.fileno(), length, old_offset)
            target.seek(offset - ROOM)
            target.write(_headers(sample, _suffix(content, name), size, int(index.labels[sample])))
            target.write(b"" if is_in_place else content)
        target.truncate(offset + padded(size))
        target.truncate(offset + padded(size) + 2 * BLOCKSIZE)  # Zeros end a tar.
        os.fsync(target)


def _headers(sample: int, suffix: str, size: int, label: int) -> bytes:
    image, cls = tarfile.TarInfo(f"{sample:010d}{suffix}"), tarfile.TarInfo(f"{sample:010d}.cls")
    image.size, cls.size = size, len(str(label))
    if label < 0:  # With no label, an extended header fills the gap. Tar readers do not list it.
        image.pax_headers = {"comment": "no class"}
        return image.tobuf()
    return cls.tobuf() + str(label).encode().ljust(BLOCKSIZE, b"\0") + image.tobuf()


def _suffix(data: bytes, name: str) -> str:
    """Return the file suffix for a packed image, from its first bytes or else its original name.

    The suffix must be right, because WebDataset chooses its decoder by it.
    """
    if data.startswith(PNG_START):
        return ".png"
    if data.startswith(NPY_START):
        return ".npy"
    if is_dicom(data) and not is_image(name):
        return ".dcm"
    if data.startswith(JPEG_START) or not is_image(name):
        return ".jpg"
    return os.path.splitext(name)[1].lower()
