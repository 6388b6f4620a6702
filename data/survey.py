"""What a dataset's files hold: all of them for `data scan`, or a sample before a run."""

import logging
import os
import re
import time
from collections import Counter
from collections.abc import Iterable
from contextlib import closing
from functools import partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mocofast.data.config import DataConfig
from mocofast.data.decode import read_picture
from mocofast.data.images.contrast import Contrast, ContrastTally, measure
from mocofast.data.images.errors import UnusableImage
from mocofast.data.index.changes import check_shards
from mocofast.data.index.index import Index
from mocofast.data.parallel.workers import map_in_threads
from mocofast.data.readers.kinds import IMAGE_SUFFIXES, is_annotation, splits_among
from mocofast.data.readers.records import describe_ignored
from mocofast.data.sampling.order import random_order
from mocofast.data.unusable import Unusable, is_mostly_unusable
from mocofast.errors import UsageError

log = logging.getLogger(__name__)

SAMPLED_FILES = 64
_FEWEST_SAMPLED, _SECONDS_TO_SAMPLE, _THREADS = 16, 3.0, 4
_MOST_FOLDERS_SEARCHED = 32
_MOST_SPLITS = 4


class Described(NamedTuple):
    kind: str
    height: int
    width: int
    contrast: Contrast
    remark: str
    is_named_like_a_mask: bool


def describe(index: Index, config: DataConfig, sample: int) -> Described | Unusable:
    try:
        picture = read_picture(index.read(sample), config.max_pixels, config.value_range)
    except UnusableImage as error:
        return Unusable(sample, index.path(sample), str(error))
    height, width, _ = picture.pixels.shape
    contrast = measure(picture.pixels, picture.deep, config.value_range)
    like_a_mask = _is_named_like_a_mask(index.name(sample))
    return Described(picture.kind, height, width, contrast, picture.remark, like_a_mask)


def _is_named_like_a_mask(name: str) -> bool:
    """Such as `masks/1.png` or `1_mask.png`."""
    *folders, file = name.split("/")
    later_words = re.split(r"[._-]", os.path.splitext(file)[0])[1:]
    return any(map(is_annotation, [*folders[-2:], *later_words[-1:]]))


class Survey:
    def __init__(self, config: DataConfig) -> None:
        self.kinds, self.sizes = Counter[str](), Counter[tuple[int, int]]()
        self.contrast = ContrastTally(config.value_range)
        self.unusable: list[Unusable] = []
        self._remarks = Counter[str]()
        self._named_like_masks = 0

    def __len__(self) -> int:
        return self.contrast.count + len(self.unusable)

    def add(self, result: Described | Unusable) -> None:
        if isinstance(result, Unusable):
            self.unusable.append(result)
            return
        self.kinds[result.kind] += 1
        self.sizes[result.width, result.height] += 1
        self.contrast.add(result.contrast)
        self._named_like_masks += result.is_named_like_a_mask
        if result.remark:
            self._remarks[result.remark] += 1

    def notes(self, noun: str) -> list[str]:
        counts = dict(self._remarks)
        if 0.1 <= self._named_like_masks / len(self) <= 0.9:  # A few, or all, is a coincidence.
            counts["are named like masks, but are used as images"] = self._named_like_masks
        remarks = [f"{count:,} of {len(self):,} {noun} {text}." for text, count in counts.items()]
        return [*self.contrast.findings(noun), *remarks]


def listing_notes(index: Index, source: str | Path) -> list[str]:
    """What the owner should know before any image is read."""
    notes = list(index.record.get("notes", []))
    if index.ignored:
        notes.append(f"{source} has {len(index):,} images. {describe_ignored(index.ignored)}")
    if len(index.classes) <= _MOST_SPLITS and splits_among(index.classes):
        notes.append(
            f"The classes of {source} are {', '.join(index.classes)}. "
            "Did you mean only one of those folders?"
        )
    if len(index.classes) == len(index) > SAMPLED_FILES:
        notes.append(f"Each image of {source} has a class of its own. Are those row numbers?")
    return [note.strip() for note in notes]


def index_notes(index: Index) -> list[str]:
    """With those on shards that have changed since. A rewritten one is refused."""
    return [*check_shards(index), *listing_notes(index, index.source)]


def show_notes(notes: Iterable[str]) -> None:
    for note in notes:
        log.warning(note, extra={"label": "note"})


def check_dataset(index: Index, config: DataConfig, refuse_flat: bool = True) -> None:
    """Read a sample of the files, show what is worth a note, and refuse what cannot be meant."""
    show_notes(index_notes(index))
    survey = _survey_a_sample(index, config)
    if is_mostly_unusable(len(survey.unusable), len(survey), config.max_unusable):
        raise UsageError(_why_unusable(index, survey))
    if refuse_flat and (survey.contrast.needs_a_range() or survey.contrast.is_blank()):
        raise UsageError(
            f"In {index.source}, {' '.join(survey.contrast.findings('sampled images'))}"
        )
    show_notes(f"In {index.source}, {note}" for note in survey.notes("sampled images"))
    probes = Counter(filter(None, index.record["probes"]))
    if probes.total() >= _FEWEST_SAMPLED and 2 * max(probes.values()) > probes.total():
        show_notes([f"Most sampled files of {index.source} are one image, perhaps a placeholder."])


def sampled(index: Index) -> list[int]:
    """Always the same samples, from all over the dataset."""
    positions = np.arange(min(SAMPLED_FILES, len(index)))
    return list(map(int, random_order(positions, len(index), seed=0, epoch=0)))


def _survey_a_sample(index: Index, config: DataConfig) -> Survey:
    """On slow storage, or with huge images, it reads fewer of them."""
    survey, deadline = Survey(config), time.monotonic() + _SECONDS_TO_SAMPLE
    results = map_in_threads(partial(describe, index, config), sampled(index), _THREADS)
    with closing(results):
        for result in results:
            survey.add(result)
            if len(survey) >= _FEWEST_SAMPLED and time.monotonic() > deadline:
                break
    return survey


def _why_unusable(index: Index, survey: Survey) -> str:
    ((reason, _),) = Counter(each.reason for each in survey.unusable).most_common(1)
    example = next(each for each in survey.unusable if each.reason == reason)
    remedy = f"List them with `mocofast data scan {index.source}`."
    if not index.shards and not os.path.lexists(example.path):
        remedy = _why_missing(index, index.name(example.sample))
    return (
        f"{len(survey.unusable)} of {len(survey)} sampled files of {index.source} are unusable, "
        f"such as {example.path} ({reason}). {remedy}"
    )


def _why_missing(index: Index, name: str) -> str:
    if index.source.is_dir():
        return "They were there when the run started. Restore them, or mount their storage."
    if re.match(r"[A-Za-z]:/", name):
        return "The list has paths of a Windows drive. Make them relative to the list's folder."
    if re.search("[\udc80-\udcff]", name):
        return "The list is not UTF-8 text. Save it so, as a list or as CSV UTF-8."
    if os.path.isabs(name):
        return "Mount their storage, or make the list's paths relative to its own folder."
    with os.scandir(index.root) as entries:
        beside = [Path(entry) for entry in islice(entries, 10_000) if entry.is_dir()]
    folders = [index.root, *sorted(beside)[:_MOST_FOLDERS_SEARCHED], index.root.parent, Path.cwd()]
    suffixes = ["", *IMAGE_SUFFIXES, *map(str.upper, IMAGE_SUFFIXES)]
    for path in (os.path.join(folder, name) + end for folder in folders for end in suffixes):
        if os.path.isfile(path):
            return (
                f"The list says {name}, and the file is {path}. Give each file's whole name, "
                "relative to the list's own folder."
            )
    return "A list's paths are relative to its own folder. Correct them, or mount their storage."
