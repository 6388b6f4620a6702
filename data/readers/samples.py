"""Grouping an archive's files into samples: one image each, with the labels that lie beside it."""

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
# The most files that one sample may have. If more share a key, they are numbered images, such as
# `cat.1.jpg`, and not one sample's fields.
_MOST_FIELDS = 64
_MAIN_WORDS = ("", "image", "img", "rgb", "color", "input", "photo")
# Matches a word that names a field, such as `mask`. A number or a hash in its place distinguishes
# separate pictures instead.
_WORD = re.compile(r"([a-z_-]+\d?)?")
# Matches the name of an archive that is one of a numbered series, and so is not a class name:
# `00012`, `train-00012`, `shard12` or `part-3-of-8`.
_SERIAL_NAME = re.compile(
    r"(?!class|label)(.*[-_. ]|shard|part|chunk|batch|data|train|val|test|images?|archive)?\d+",
    re.IGNORECASE,
)


class Member(NamedTuple):
    """A file found in a dataset: an image if `labels` is None, and otherwise a file of labels."""

    name: str
    archives: tuple[str, ...]  # The archives that contain the file, the outermost first.
    labels: dict[str, str] | None = None
    span: tuple[int, ...] = ()


class _Keyed(NamedTuple):
    """An archive's member with its name split by WebDataset's rule, for sorting files into samples.

    A sample's files share their name up to its first dot, which gives the `key`. The rest of the
    name is the `field`.
    """

    key: tuple[tuple[str, ...], str]
    qualifier: str  # The field without its suffix, such as `mask` for `mask.png`.
    is_image: bool  # False for a label file, which thus sorts before the image with its stem.
    position: int
    field: str
    member: Member


def samples(members: Iterable[Member], listing: Listing) -> Iterator[Record]:
    """Group an archive's files into samples, and return a record for each, in the archive's order.

    A sample is an image with its labels. Its files need not be adjacent, as `tar` may scatter them.
    """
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
    """Return a sort key that puts a sample's main picture before its masks and other images."""
    word, is_jpeg = file.qualifier, file.field.endswith(("jpg", "jpeg"))
    return is_annotation(word), word not in _MAIN_WORDS, not is_jpeg, file.field


def _side_fields(files: list[_Keyed]) -> set[str]:
    """Return the name endings, such as `mask.png`, of the extra images that samples do not use.

    An ending counts if most samples have it in addition to a main picture. That rule spares names
    such as `cat.1.jpg` and `st.paul.jpg`, which have dots too but follow no such scheme.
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
        # A label file applies to the picture with the same stem, or else to the whole sample.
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
