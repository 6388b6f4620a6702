"""Fetching a source's images into local tars, in steps that outlast an interruption.

A sample's number, its class's number and even whether it is a mask are known only once the whole
source has been seen. So images first go to these tars as they come, and are indexed from there.
"""

import hashlib
import json
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import chain, count, takewhile
from pathlib import Path
from typing import Any

from mocofast.data.images.errors import UnusableImage
from mocofast.data.index.index import Index
from mocofast.data.pack_parts import Item, PartReader
from mocofast.data.parallel.jobs import map_jobs
from mocofast.data.parallel.workers import map_in_threads
from mocofast.data.progress import Progress
from mocofast.data.readers.contents import Part
from mocofast.data.readers.records import Ignored, Listing, Record, Shard
from mocofast.data.readers.samples import Member, samples
from mocofast.data.readers.tar import TarWriter
from mocofast.files import atomic_write

# An interruption loses at most one segment of each part that is under way.
SEGMENT_BYTES, SEGMENT_ITEMS = 1 << 28, 16384


def fingerprint(*values: object) -> str:
    return hashlib.sha256(ascii(values).encode()).hexdigest()[:20]


def write_json(file: Path, value: Any) -> None:
    with atomic_write(file) as stream:
        stream.write(json.dumps(value).encode())


class FetchedIndex(Index):
    """The fetched tars as a dataset. Its messages name the source, not the copy."""

    origins: list[str]  # For each tar, where its images came from.
    problems: dict[str, str]  # For each path that could not be read, the reason.

    def path(self, sample: int) -> str:
        name, (shard, _, _) = self.locate(sample)
        return self.origins[shard] + name

    def read(self, sample: int) -> bytes:
        if self.problems and (problem := self.problems.get(self.path(sample))):
            raise UnusableImage(problem)
        return super().read(sample)

    def release(self, before: int) -> None:
        """Delete the tars that hold only samples before this one."""
        for name in reversed(self.shards[: self.locate(before)[1][0]]):
            if not (self.root / name).exists():
                break
            (self.root / name).unlink()


@dataclass(frozen=True)
class Fetch:
    """Each part gets a folder of segments: a tar, and a JSON file that says that it is whole."""

    reader: PartReader
    parts: Iterable[Part]
    folder: Path
    convert: Callable[[bytes], bytes] | None
    settings: object  # All else that changes what is stored.

    def run(self, listing: Listing, workers: int) -> FetchedIndex:
        parts = sum(1 for _ in self.parts)
        processes = min(workers, parts)
        progress = Progress("fetching", "images")
        # With few parts, threads share the shrinking. Pillow releases the interpreter's lock.
        fetch_part = partial(self._fetch_part, progress, workers // max(1, processes))
        finished = Progress("fetched", "parts of the source", parts)
        with closing(map_jobs(fetch_part, self.parts, processes)) as fetched:
            for _ in fetched:
                finished.advance(1)
        self.folder.mkdir(exist_ok=True)  # If there is no part.
        origins: list[str] = []
        problems: dict[str, str] = {}
        records = chain.from_iterable(
            self._records(part, listing, origins, problems) for part in self.parts
        )
        index = FetchedIndex.build(records, listing, self.folder, listing.scratch / "index.pt")
        index.origins, index.problems = origins, problems
        return index

    def identity(self) -> str:
        digest = hashlib.sha256()
        for part in self.parts:
            digest.update(self._folder_of(part).name.encode())
        return digest.hexdigest()

    def forget_unreadable(self) -> None:
        """So that the next attempt asks for those files again."""
        for part in self.parts:
            rows = (row for file in self._segments(part) for row in json.loads(file.read_text()))
            if part.kind == "images" and any(problem for *_, problem in rows):
                shutil.rmtree(self._folder_of(part))

    def _folder_of(self, part: Part) -> Path:
        return self.folder / fingerprint(part, self.settings)

    def _segments(self, part: Part) -> list[Path]:
        folder = self._folder_of(part)
        return list(takewhile(Path.exists, (folder / f"{number}.json" for number in count())))

    def _fetch_part(self, progress: Progress, threads: int, part: Part) -> None:
        folder, ignored = self._folder_of(part), Ignored()
        if (folder / "ignored.json").exists():  # It is written last.
            return
        segments = self._segments(part)
        rows = [len(json.loads(file.read_text())) for file in segments]
        items = self.reader.items(part, ignored, skip=sum(rows))
        if self.convert:
            items = map_in_threads(self._converted, items, max(1, threads))
        for number, first in enumerate(items, start=len(segments)):
            _write_segment(folder / f"{number}.tar", chain([first], items), progress)
        write_json(folder / "ignored.json", ignored)

    def _converted(self, item: Item) -> Item:
        return item._replace(data=self.convert(item.data)) if self.convert and item.data else item

    def _records(
        self, part: Part, listing: Listing, origins: list[str], problems: dict[str, str]
    ) -> Iterator[Record]:
        listing.ignored.merge(json.loads((self._folder_of(part) / "ignored.json").read_text()))
        is_archive = part.kind == "archives"
        origin = self.reader.storage.shown(
            part.folder + (f"{part.names[0]}/" if is_archive else "")
        )

        def members() -> Iterator[Member]:
            for file in self._segments(part):
                tar = str(file.with_suffix(".tar").relative_to(self.folder))
                listing.shards.append(Shard(tar, size=0, modified_ns=0))
                origins.append(origin)
                for name, inside, place, label, problem in json.loads(file.read_text()):
                    span = (len(origins) - 1, place[0], place[1]) if place else None
                    if problem:
                        problems[origin + "/".join([*inside, name])] = problem
                    yield Member(name, (part.names[0], *inside), span, label)

        if is_archive:
            return samples(members(), listing.scratch, listing.ignored)
        return (Record(name, label, span=span) for name, _, span, label in members())


def _write_segment(file: Path, items: Iterator[Item], progress: Progress) -> None:
    """It takes items until it is full."""
    rows = []
    with atomic_write(file) as stream, closing(TarWriter(stream)) as tar:
        for name, data, label, inside, problem in items:
            place = None
            if data is not None:
                place = tar.add(name, data), len(data)
                progress.advance(1)
            rows.append((name, inside, place, label, problem))
            if len(rows) >= SEGMENT_ITEMS or stream.tell() >= SEGMENT_BYTES:
                break
    write_json(file.with_suffix(".json"), rows)
