"""From an archive's files to its samples: one image each, with the labels that lie beside it."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import chain, groupby, islice
from typing import NamedTuple

from mocofast.data.labels.labels import FOLDER, merged
from mocofast.data.readers.kinds import (
    are_the_images,
    folder_of,
    is_annotation,
    is_array,
    is_image,
    suffix_of,
)
from mocofast.data.readers.records import Ignored, Listing, Record
from mocofast.data.spill import sorted_on_disk

_SURVEYED_SAMPLES = 10_000
_MOST_FIELDS = 64  # Of one sample. More files with one key are numbered, as `cat.1.jpg` is.
_MAIN_WORDS = ("", "image", "img", "rgb", "color", "input", "photo")
_WORD = re.compile(r"([a-z_-]+\d?)?")  # It names a field. Numbers and hashes tell pictures apart.
# `00012`, `train-00012`, `shard12` or `part-3-of-8`: one of a series, and no class.
_SERIAL_NAME = re.compile(
    r"(?!class|label)(.*[-_. ]|shard|part|chunk|batch|data|train|val|test|images?|archive)?\d+",
    re.IGNORECASE,
)


class Member(NamedTuple):
    """An image, or a file of `labels`."""

    name: str
    archives: tuple[str, ...]  # That it lies in, the outermost first.
    labels: dict[str, str] | None = None
    span: tuple[int, ...] = ()


class _Keyed(NamedTuple):
    """In WebDataset, a sample's files share their name up to its first dot. The rest is a field."""

    key: tuple[tuple[str, ...], str]
    qualifier: str  # `mask`, of the field `mask.png`.
    is_image: bool  # So that labels sort before the images with their stem.
    position: int
    field: str
    member: Member


def samples(members: Iterable[Member], listing: Listing) -> Iterator[Record]:
    """In the archive's order. A sample's files need not lie together, as `tar` may scatter them."""
    by_key = sorted_on_disk(map(_keyed, enumerate(members)), listing.scratch)
    surveyed = list(islice(by_key, _SURVEYED_SAMPLES))
    pictures = [f for f in surveyed if f.is_image and not is_annotation(f.qualifier)]
    arrays = sum(is_array(file.member.name) for file in pictures)
    files: Iterator[_Keyed] = chain(surveyed, by_key)
    if not are_the_images(arrays, len(pictures) - arrays):
        files = _without_arrays(files, listing.ignored)
        surveyed = [file for file in surveyed if not is_array(file.member.name)]
    chosen = _choose(files, _side_fields(surveyed), listing.ignored)
    return (record for _, record in sorted_on_disk(chosen, listing.scratch))


def _without_arrays(files: Iterable[_Keyed], ignored: Ignored) -> Iterator[_Keyed]:
    for file in files:
        if is_array(file.member.name):
            ignored.add(suffix_of(file.member.name))
        else:
            yield file


def _keyed(numbered: tuple[int, Member]) -> _Keyed:
    position, member = numbered
    folder = folder_of(member.name)
    stem, _, field = member.name[len(folder) :].partition(".")
    qualifier = field.lower().rpartition(".")[0]
    if member.labels is not None and is_image(f".{qualifier}"):  # As in `7.jpg.json`.
        qualifier = qualifier.rpartition(".")[0]
    key = member.archives, folder + stem
    return _Keyed(key, qualifier, member.labels is None, position, field.lower(), member)


def _rank(file: _Keyed) -> tuple[bool, bool, bool, str]:
    """The lowest is a sample's own picture."""
    word, is_jpeg = file.qualifier, file.field.endswith(("jpg", "jpeg"))
    return is_annotation(word), word not in _MAIN_WORDS, not is_jpeg, file.field


def _side_fields(files: list[_Keyed]) -> set[str]:
    """The image fields that most samples have beside a better one.

    Names such as `cat.1.jpg` and `st.paul.jpg` have dots too, but follow no such scheme.
    """
    beside_better, keys = Counter[str](), 0
    for _, group in groupby((file for file in files if file.is_image), lambda file: file.key):
        keys += 1
        named = {file.field: file for file in group if _WORD.fullmatch(file.qualifier)}
        if len(named) > 1:
            beside_better.update(file.field for file in sorted(named.values(), key=_rank)[1:])
    return {field for field, count in beside_better.items() if 2 * count > keys}


def _choose(
    files: Iterable[_Keyed], side_fields: set[str], ignored: Ignored
) -> Iterator[tuple[int, Record]]:
    for _, group in groupby(files, lambda file: file.key):
        first_files = list(islice(group, _MOST_FIELDS))
        pictures = {file.qualifier for file in first_files if file.is_image}
        has_picture = not all(map(is_annotation, pictures))
        # Labels are those of the picture with their own stem, or else of the whole sample.
        shared: dict[str, str] = {}
        for file in first_files:
            if file.qualifier not in pictures and _WORD.fullmatch(file.qualifier):
                shared = merged(shared, file.member.labels or {})
        own, stem = shared, None
        for _, qualifier, is_picture, position, field, member in chain(first_files, group):
            labels = member.labels or {}
            own, stem = merged(own, labels) if qualifier == stem else shared | labels, qualifier
            if not is_picture:
                continue
            if field in side_fields or (has_picture and is_annotation(qualifier)):
                ignored.add(f".{field} beside a sample's image")
                continue
            name, archives, _, span = member
            folder = _as_folder(archives[-1]) + folder_of(name)
            yield position, Record("/".join([*archives[1:], name]), own | {FOLDER: folder}, span)


@lru_cache
def _as_folder(archive: str) -> str:
    folder = folder_of(archive)
    stem = archive[len(folder) : -len(suffix_of(archive))]
    return f"{folder}{'' if _SERIAL_NAME.fullmatch(stem) else stem}/"
