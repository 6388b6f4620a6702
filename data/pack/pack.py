"""The `data pack` command, which writes a dataset as WebDataset-style tar shards with an index."""

import logging
import os
import shutil
from collections import deque
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from itertools import chain, groupby, islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mocofast.base.console import track
from mocofast.base.errors import StorageAway, UsageError
from mocofast.base.files import PARTIAL_SUFFIX, locked, scratch_folder
from mocofast.data.index.cache import new_index, open_index, records_of
from mocofast.data.index.changes import check_shards
from mocofast.data.index.index import Index
from mocofast.data.pack.convert import Converter
from mocofast.data.pack.parts import Archives, Parquet, Part, Samples, grouped
from mocofast.data.pack.shards import (
    ROOM,
    DraftWriter,
    finish_shard,
    members_in,
    padded,
    read_receipt,
)
from mocofast.data.parallel.process_pool import map_in_processes
from mocofast.data.parallel.workers import chunked
from mocofast.data.readers.contents import Contents, find_contents, locate
from mocofast.data.readers.kinds import PACKED_INDEX, UNFINISHED_PACK
from mocofast.data.readers.metadata import with_metadata
from mocofast.data.readers.parquet import require_one_dataset
from mocofast.data.readers.records import Listing, Place, Record
from mocofast.data.spill import Spill
from mocofast.data.store.clients import tag_of
from mocofast.data.survey import SAMPLED_FILES, listing_notes, sampled, show_notes, survey_files
from mocofast.data.unusable import Unusable, is_mostly_unusable, is_too_many

log = logging.getLogger(__name__)

_MOST_NAMED = 10


class Packed(NamedTuple):
    dataset: Index
    unusable: list[Unusable]
    ignored: dict[str, int]


@dataclass(kw_only=True)
class Pack:
    """A job that packs the dataset `source` into tar shards with an index, in the folder `out`.

    It works in a folder named `out` plus `.partial`, so `out` appears only once it is complete.
    """

    source: str
    out: Path
    shard_size: int
    converter: Converter
    image_column: str
    workers: int

    def __post_init__(self) -> None:
        self._config, self._label_column = self.converter.config, self.converter.config.label_column
        self._partial = self.out.with_name(self.out.name + PARTIAL_SUFFIX)
        self._unusable: list[Unusable] = []

    def run(self) -> Packed:
        place = locate(self.source, self._config)
        self._check_arguments(place)
        with self._working() as (work, scratch):
            listing = Listing(place, scratch)
            contents = find_contents(listing)
            parts = self._parts(contents, listing)
            folders = self._write_parts(parts, listing, work)

            shards = scratch / "shards"
            packed = Listing(replace(place, kind="pack", root=str(shards)), scratch)
            moves = Spill[tuple[Path, int, np.ndarray]](scratch)
            records = self._records(parts, folders, listing, packed, moves)
            # Loose images already got their metadata when they were indexed.
            if contents.kind == "archives":
                records = with_metadata(records, contents.tables, listing)
            records = _then_findings(records, listing, packed)
            index = new_index(records, packed, shards / PACKED_INDEX, self._label_column)
            show_notes(listing_notes(index))
            self._refuse_unfit(index)

            shards.mkdir()
            workers = min(self.workers, len(moves)) if len(moves) > 1 else 0
            finished = map_in_processes(lambda move: finish_shard(index, *move), moves, workers)
            deque(track(finished, "finishing shards", len(moves)), maxlen=0)
            for (draft, _, _), shard in zip(moves, index.shards, strict=True):
                if not os.path.exists(shard):
                    draft.replace(shard)
            index.stored |= {"source": str(self.out), "notes": [], "ignored": {}}
            index.save(packed.place.versions(packed.shards))
            shards.replace(self.out)
        return Packed(index, self._unusable, dict(listing.ignored.most_common()))

    def _check_arguments(self, place: Place) -> None:
        out, max_side = self.out, self.converter.max_side
        if self.shard_size < 1 or (max_side is not None and max_side < 1):
            raise UsageError("--shard_size and --max_side must be at least 1.")
        if out.exists() and (out.is_file() or any(out.iterdir())):
            raise UsageError(f"{out} is not an empty folder. Use another --out.")
        if out.is_relative_to(Path(place.location).resolve()):
            raise UsageError(f"{out} is inside the dataset. Use an --out beside it.")
        if self._partial.exists() and not (self._partial / UNFINISHED_PACK).exists():
            raise UsageError(f"{self._partial} is in the way. Move it, or use another --out.")

    @contextmanager
    def _working(self) -> Iterator[tuple[Path, Path]]:
        """Lock the pack's `.partial` folder, and yield a work folder and a scratch folder in it.

        The work folder survives an interruption, so that the same command can continue. The scratch
        folder is always deleted.
        """
        partial, config = self._partial, self._config
        settings = self.converter.max_side, config.value_range, config.max_pixels, self.shard_size
        more = self.image_column, config.channels, config.group_column, self.converter.as_jpeg
        work = partial / f"{tag_of(*settings, *more):x}"
        with locked(
            partial / UNFINISHED_PACK, f"Another pack is writing to {partial}. Wait for it."
        ):
            for other in set(filter(Path.is_dir, partial.iterdir())) - {work}:
                shutil.rmtree(other)
            if work.exists():
                log.info(f"Continuing from {partial}.")
            try:
                with scratch_folder(partial / "scratch") as scratch:
                    yield work, scratch
            except BaseException as error:
                if any(work.glob("*/*.json")):
                    log.info(f"The work so far is in {partial}. The same command continues it.")
                else:
                    shutil.rmtree(partial, ignore_errors=True)
                if isinstance(error, StorageAway):
                    raise UsageError(*error.args) from None
                raise
        shutil.rmtree(partial)

    def _parts(self, contents: Contents, listing: Listing) -> list[Part]:
        place = listing.place
        if self.image_column and contents.kind != "parquet":
            raise UsageError(
                "--image_column is for parquet files. In a table, name the image column `path`."
            )
        if contents.kind not in ("archives", "parquet"):
            return self._parts_of_index(contents, listing)
        groups = grouped(place, list(contents.names))
        parts: list[Part]
        if contents.kind == "parquet":
            require_one_dataset(place, list(contents.names))
            parts = [Parquet(place, files, self.image_column) for files in groups]
        else:
            parts = [Archives(place, files) for files in groups]
        items = chain.from_iterable(
            part.items(Listing(place, listing.scratch), 0) for part in parts
        )
        files = ((item.path, item.content) for item in items if isinstance(item.content, bytes))
        self.converter.refuse_flat(islice(files, SAMPLED_FILES), place.location)
        return parts

    def _parts_of_index(self, contents: Contents, listing: Listing) -> list[Part]:
        if contents.kind == "pack":
            index = open_index(self.source, self._config)
            show_notes(check_shards(index))
        else:
            index = new_index(records_of(contents, listing), listing, listing.scratch / "index")
        self._label_column = self._label_column or index.label_column
        listing.doubt = index.stored["doubt"]
        survey_files(index, self._config)
        samples = sampled(index)
        read = zip(map(index.path, samples), index.read_all(samples), strict=True)
        files = ((path, content) for path, content in read if isinstance(content, bytes))
        self.converter.refuse_flat(files, index.location)
        return [Samples(index, samples) for samples in chunked(len(index), self.shard_size)]

    def _write_parts(self, parts: list[Part], listing: Listing, work: Path) -> list[Path]:
        processes = min(self.workers, len(parts)) if len(parts) > 1 else 0
        threads = self.workers // max(1, processes)
        writer = DraftWriter(work, self.converter, self.shard_size, threads, len(parts) == 1)

        def write(number: int) -> Path:
            return writer.write(parts[number], Listing(listing.place, listing.scratch))

        with closing(map_in_processes(write, range(len(parts)), processes)) as folders:
            return list(track(folders, "packing parts", len(parts), shown=len(parts) > 1))

    def _records(
        self,
        parts: list[Part],
        folders: list[Path],
        listing: Listing,
        packed: Listing,
        moves: Spill[tuple[Path, int, np.ndarray]],
    ) -> Iterator[Record]:
        """Yield each sample's record, with its span set to its position in the finished shards.

        For each shard, also append to `moves` its draft file, the number of its first sample, and
        its images' offsets in the draft.
        """
        sample = 0
        for part, folder in zip(parts, folders, strict=True):
            listing.add(*read_receipt(folder / "end")["findings"])
            problems: dict[tuple[int, ...], list[str]] = {}
            records = part.records(members_in(folder, problems), listing)
            for draft, group in groupby(records, lambda record: record.span[0]):
                kept, end = list(group), 0
                moves.append((folder / f"{draft}.tar", sample, np.array([r.span[1] for r in kept])))
                for record in kept:
                    if record.span in problems:
                        self._unusable.append(Unusable(sample, *problems[record.span]))
                    yield record._replace(span=(len(packed.shards), end + ROOM, *record.span[2:]))
                    sample, end = sample + 1, end + ROOM + padded(record.span[2])
                packed.shards.append(f"shard-{len(packed.shards):06d}.tar")

    def _refuse_unfit(self, index: Index) -> None:
        count, total, limit = len(self._unusable), len(index), self._config.max_unusable
        if is_too_many(count, total, limit) or is_mostly_unusable(count, total, limit):
            raise UsageError(
                f"{count:,} of {total:,} files are unusable, more than --max_unusable "
                f"({limit:.1%}) allows, such as:",
                *(f"  {path}: {reason}" for _, path, reason in self._unusable[:_MOST_NAMED]),
                "Restore them or raise the limit, then run the command again.",
            )
        if index.labels.doubt and self._config.label_column:
            raise UsageError(*index.labels.doubt)


def _then_findings(records: Iterator[Record], source: Listing, packed: Listing) -> Iterator[Record]:
    """Yield the records, then copy the source listing's ignored files, doubt and notes to `packed`.

    Those findings are complete only after the last record has been read.
    """
    yield from records
    packed.add(source.ignored, source.doubt)
    packed.notes = source.notes
