"""`data pack`: a dataset as ordinary WebDataset-style tar shards, with their index."""

import io
import os
import tarfile
import tempfile
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from pathlib import Path

from PIL import Image

from mocofast.data.config import DataConfig
from mocofast.data.decode import decode
from mocofast.data.images.errors import UnusableImage
from mocofast.data.sources.index import PACKED_INDEX, Index
from mocofast.data.sources.listing import IMAGE_SUFFIXES, Listing
from mocofast.data.workers import chunked, map_in_processes
from mocofast.errors import UsageError

_JPEG_QUALITY = 95


def pack(
    index: Index, out: Path, shard_size: int, max_side: int | None, workers: int
) -> Iterator[str]:
    """Yields each shard's name as it is written. `out` appears only once it is complete.

    An unreadable file becomes an empty member, so that every sample keeps its number.
    """
    out = out.resolve()
    if shard_size < 1 or (max_side is not None and max_side < 1):
        raise UsageError("--shard_size and --max_side must be at least 1.")
    if out.exists() and (out.is_file() or any(out.iterdir())):
        raise UsageError(f"{out} is not an empty folder. Use another --out.")
    if out.is_relative_to(index.source.resolve()):
        raise UsageError(f"{out} is inside the dataset. Use an --out beside it.")
    out.parent.mkdir(parents=True, exist_ok=True)
    listing = Listing(
        names=[index.name(sample) for sample in range(len(index))],
        labels=[index.classes[label] if label >= 0 else "" for label in index.labels],
    )
    with tempfile.TemporaryDirectory(dir=out.parent, prefix=".pack-") as temporary:
        staging = Path(temporary, "shards")
        staging.mkdir()
        write = partial(_write_shard, index, staging, max_side)
        jobs = enumerate(chunked(len(index), shard_size))
        with closing(map_in_processes(write, jobs, workers)) as shards:
            for name, spans in shards:
                listing.shards.append(name)
                listing.spans += spans
                yield name
        Index.of(listing, staging).save(staging / PACKED_INDEX)
        staging.replace(out)


def _write_shard(
    index: Index, folder: Path, max_side: int | None, job: tuple[int, range]
) -> tuple[str, list[tuple[int, int, int]]]:
    number, samples = job
    name, spans = f"shard-{number:06d}.tar", []
    with tarfile.open(folder / name, "w", format=tarfile.USTAR_FORMAT) as archive:
        for sample in samples:
            data, suffix = _content(index, sample, max_side)
            spans.append((number, archive.offset + tarfile.BLOCKSIZE, len(data)))
            _add(archive, f"{sample:010d}{suffix}", data)
            label = index.labels[sample]
            if label >= 0:
                _add(archive, f"{sample:010d}.cls", str(label).encode())
    return name, spans


def _add(archive: tarfile.TarFile, name: str, data: bytes) -> None:
    member = tarfile.TarInfo(name)
    member.size = len(data)
    archive.addfile(member, io.BytesIO(data))


def _content(index: Index, sample: int, max_side: int | None) -> tuple[bytes, str]:
    suffix = os.path.splitext(index.name(sample))[1].lower()
    if suffix not in IMAGE_SUFFIXES:
        suffix = ".jpg"
    data = b""
    try:
        data = index.read(sample)
        if max_side is None:
            return data, suffix
        image = Image.fromarray(decode(data, DataConfig().max_pixels))
    except UnusableImage:
        return data, suffix
    if max(image.size) <= max_side:
        return data, suffix
    image.thumbnail((max_side, max_side), Image.Resampling.LANCZOS)
    shrunk = io.BytesIO()
    image.save(shrunk, "JPEG", quality=_JPEG_QUALITY)
    return shrunk.getvalue(), ".jpg"
