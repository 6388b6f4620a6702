"""Finding what kind of dataset a path, a pattern or a URL names, and which files belong to it."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple
from zipfile import ZipFile

from mocofast.base import outages
from mocofast.base.console import track
from mocofast.base.errors import UsageError
from mocofast.base.urls import is_url, public_form, public_location
from mocofast.data.config import DataConfig
from mocofast.data.images.dicom import DICOM_HEADER_BYTES, is_dicom
from mocofast.data.images.errors import NEEDS_A_DATASET, UnusableImage
from mocofast.data.parallel.workers import map_in_threads
from mocofast.data.readers import kinds
from mocofast.data.readers.folder import walk
from mocofast.data.readers.kinds import folder_of, is_archive, is_image, suffix_of
from mocofast.data.readers.records import Ignored, Kind, Listing, Place, whole
from mocofast.data.readers.table_rows import read_lines, storable
from mocofast.data.source import READS_AT_ONCE
from mocofast.data.spill import Spill, batched
from mocofast.data.store.clients import FOLDER
from mocofast.data.store.store import Store

MOST_EXPANDED = 1_000_000
_MOST_NAMED, _PROBED_FILES = 8, 64
_WILDCARD = re.compile(r"\*|\{[^{}]*(\.\.|,)[^{}]*\}")
# Files with these suffixes are always lists, even if their first bytes look like an archive's.
_LISTS = (".txt", ".csv", ".tsv")
_OTHER_TABLES = (".xlsx", ".xls", ".ods", ".json", ".jsonl")


class Contents(NamedTuple):
    kind: Kind  # "images", "archives" or "parquet"; or "list" or "pack" if the place is one.
    names: Spill[str]
    tables: list[str]  # The metadata files with labels that lie beside loose images or archives.


def locate(path: str | Path, config: DataConfig) -> Place:
    if not str(path):
        raise UsageError(
            "No dataset was given. Name a folder of images, in pretraining as data.path."
        )
    store, location = Store([str(path), config.root], config.cache_gb), public_location(path)
    if not os.path.exists(location) and (wildcard := _WILDCARD.search(location)):
        root = folder_of(location[: wildcard.start()])
        return Place(store, location, "pattern", root, config.group_column)
    if not is_url(location) and not os.path.exists(location):
        raise UsageError(f"{path} does not exist. Give a folder of images or shards, or a list.")
    kind, location = _kind_of(location, store), location.rstrip("/") or "/"
    root = location if kind in ("pack", "folder") else folder_of(location)
    if kind == "list" and config.root:
        root = public_location(config.root)
    return Place(store, location, kind, root, config.group_column)


def _kind_of(location: str, store: Store) -> Kind:
    if os.path.exists(os.path.join(location, kinds.UNFINISHED_PACK)):
        raise UsageError(f"{location} is an unfinished pack. Run its `mocofast data pack` again.")
    if not is_archive(location) and store.is_file(os.path.join(location, kinds.PACKED_INDEX)):
        return "pack"
    if location.endswith("/") or store.version(location).size == FOLDER:
        return "folder"
    if location.lower().endswith(_OTHER_TABLES):
        raise UsageError(
            f"{location} is not a list of paths. Save it as CSV, with a column `path`."
        )
    if location.lower().endswith(".npz"):
        raise UsageError(_why_no_npz(location, store))
    if is_image(location) or kinds.is_array(location):
        raise UsageError(f"{location} is a single image. Give the folder that holds your images.")
    with store.open(location) as stream:
        start = stream.read(512)
    if start.lower().startswith((b"<!doctype html", b"<html")) and is_url(location):
        return "folder"
    found = None if location.lower().endswith(_LISTS) else kinds.format_of(start)
    if found in ("parquet", "arrow") or location.lower().endswith(kinds.PARQUET_SUFFIXES):
        return "parquet"
    return "archives" if found or is_archive(location) else "list"


def _why_no_npz(location: str, store: Store) -> str:
    """Return the error message that explains why a `.npz` file is not accepted as a dataset.

    It is a zip file, but `data pack` would treat each array as one image, even the labels.
    """
    with whole(location, "npz"), store.open(location) as stream, ZipFile(stream) as archive:
        arrays = [name.removesuffix(kinds.ARRAY_SUFFIX) for name in archive.namelist()]
    shown = ", ".join(arrays[:_MOST_NAMED]) + (", ..." if arrays[_MOST_NAMED:] else "")
    return (
        f"{location} holds NumPy arrays ({shown}), and does not say which of them are images. "
        f"Load it in Python, and {NEEDS_A_DATASET}."
    )


def find_contents(listing: Listing) -> Contents:
    place = listing.place
    if place.kind in ("folder", "pattern"):
        names = walk(place.root, listing) if place.kind == "folder" else _matches(listing)
        batches = track(batched(names, 1024), "listing", size=len)
        return _chosen(chain.from_iterable(batches), listing)
    if place.kind == "list" and (named := _listed_archives(listing)):
        return _chosen(named, listing)
    return Contents(place.kind, Spill(listing.scratch, [os.path.basename(place.location)]), [])


def _matches(listing: Listing) -> Iterator[str]:
    # The import is local, so that a bare checkout can train without this package.
    from braceexpand import braceexpand

    place, pattern = listing.place, listing.place.location
    ranges = (abs(int(a) - int(b)) for a, b in re.findall(r"\{(\d+)\.\.(\d+)\}", pattern))
    # Check the ranges first, since braceexpand would build each of them whole in memory.
    is_vast = max(ranges, default=0) > MOST_EXPANDED
    expanded = [] if is_vast else list(islice(braceexpand(pattern), MOST_EXPANDED + 1))
    if is_vast or len(expanded) > MOST_EXPANDED:
        raise UsageError(f"{pattern} names over {MOST_EXPANDED:,} files. Give their folder.")
    for each in expanded:
        paths = place.store.glob(each) if "*" in each else [each]
        if not paths:
            raise UsageError(f"Nothing matches {each}. Check the pattern.")
        if "*" in each:
            listing.watch(each)
        for path in paths:
            if is_image(path) or is_archive(path) or place.store.version(path).size != FOLDER:
                yield path.removeprefix(place.root)
            else:
                yield from walk(path, listing, path.removeprefix(place.root).rstrip("/") + "/")


def _listed_archives(listing: Listing) -> list[str]:
    """Return the lines of the dataset's list file if it lists archives or parquet files, else [].

    The first non-blank line decides.
    """
    location = listing.place.location
    listing.watch(location)
    with listing.store.open(location) as stream:
        lines = filter(None, map(str.strip, read_lines(stream, location)))
        first = next(lines, "")
        if not public_form(first).lower().endswith(kinds.ARCHIVE_SUFFIXES + kinds.PARQUET_SUFFIXES):
            return []
        return [storable(line, location) for line in (first, *lines)]


def _chosen(names: Iterable[str], listing: Listing) -> Contents:
    """Decide whether the dataset consists of images, archives or parquet, and return those files.

    The most numerous kind wins, since there may be a cover picture beside shards, or a zip beside
    images. The other files are counted in `listing.ignored`.
    """
    images, arrays, archives, parquet, tables = (Spill[str](listing.scratch) for _ in range(5))
    unknown = Spill[str](listing.scratch)
    for name in names:
        if is_image(name):
            images.append(name)
        elif kinds.is_array(name):
            arrays.append(name)
        elif is_archive(name):
            archives.append(name)
        elif (file := os.path.basename(name)) in kinds.METADATA_NAMES:
            tables.append(name)
        # Hugging Face's `datasets` keeps the results of `map` as cache files beside a saved
        # dataset. Reading those would duplicate its images.
        elif name.lower().endswith(kinds.PARQUET_SUFFIXES) and not re.match("cache-.*arrow", file):
            parquet.append(name)
        elif file == kinds.UNFINISHED_PACK:
            raise UsageError(
                f"{listing.place.location} includes {folder_of(name)}, an unfinished pack. "
                "Keep the output of `mocofast data pack` outside the dataset."
            )
        elif file == kinds.PACKED_INDEX:
            listing.notes.append(
                f"{name} is not read, so that pack's classes are only its own numbers. "
                "To keep their names, give the packed folder itself."
            )
        elif kinds.may_be_dicom(name):
            unknown.append(name)
        else:
            listing.ignored.add(suffix_of(name))

    images = _with_dicoms(images, unknown, len(arrays) + len(archives) + len(parquet), listing)
    if listing.place.kind == "folder":
        archives = Spill(listing.scratch, _without_strays(list(archives), listing.ignored))
    if kinds.are_the_images(len(arrays), len(images) + len(archives) + len(parquet)):
        images, arrays = arrays, images
    # Beside tars, parquet files hold only captions and the like, as img2dataset writes them.
    has_tars = ".tar" in map(suffix_of, archives)
    others: tuple[Spill[str], ...]
    if len(archives) >= max(1, len(images), 0 if has_tars else len(parquet)):
        chosen, others = Contents("archives", archives, list(tables)), (images, parquet)
    elif len(parquet) >= max(1, len(images)):
        chosen, others = Contents("parquet", parquet, []), (images, archives, tables)
    else:
        chosen, others = Contents("images", images, list(tables)), (archives, parquet)
    for name in chain(arrays, *others):
        listing.ignored.add(suffix_of(name))
    if chosen.kind != "images" and (splits := kinds.splits_among(chosen.names)):
        listing.notes.append(f"The files of {' and '.join(splits)} are taken as one dataset.")
    return chosen


def _with_dicoms(
    images: Spill[str], unknown: Spill[str], others: int, listing: Listing
) -> Spill[str]:
    """Return the dataset's image files, which may be DICOMs that have no known suffix.

    If the `unknown` files far outnumber the `others` and the non-DICOM `images`, and some have
    DICOM's signature, the result is the DICOMs alone. The few ordinary pictures are then dropped,
    as they belong to the viewer that came with the export. Otherwise return `images` unchanged.
    """

    def has_signature(name: str) -> bool:
        with suppress(UnusableImage):
            read = partial(listing.store.read, listing.place.path(name), 0, DICOM_HEADER_BYTES)
            return is_dicom(outages.retrying(read, outages.LISTING_S))
        return False

    def has_suffix(name: str) -> bool:
        return name.lower().endswith(kinds.DICOM_SUFFIXES)

    others += sum(not has_suffix(name) for name in images) if len(unknown) else 0
    some = islice(unknown, 0, None, 1 + len(unknown) // _PROBED_FILES)
    if not (kinds.are_the_images(len(unknown), others) and any(map(has_signature, some))):
        for name in unknown:
            listing.ignored.add(suffix_of(name))
        return images
    dicoms = Spill[str](listing.scratch)
    verdicts = chain(
        ((name, has_suffix(name)) for name in images),
        zip(unknown, map_in_threads(has_signature, unknown, READS_AT_ONCE), strict=True),
    )
    for name, is_taken in verdicts:
        if is_taken:
            dicoms.append(name)
        else:
            listing.ignored.add(suffix_of(name))
    return dicoms


def _without_strays(archives: list[str], ignored: Ignored) -> Iterator[str]:
    """Yield the archives that belong to the dataset, and count the rest in `ignored`.

    A compressed archive is left out if a plain tar has the same stem, since it is then a copy.
    Where at least half are plain tars, it is also left out unless its name fits their numbered
    series, since it is then something else, such as a zip of annotations.
    """
    plain = {name[:-4] for name in archives if suffix_of(name) == ".tar"}
    series = {re.sub(r"\d+", "", stem) for stem in plain}
    for name in archives:
        stem = name[: -len(suffix_of(name))]
        is_apart = 2 * len(plain) >= len(archives) and re.sub(r"\d+", "", stem) not in series
        if suffix_of(name) != ".tar" and (stem in plain or is_apart):
            ignored.add(suffix_of(name))
        else:
            yield name
