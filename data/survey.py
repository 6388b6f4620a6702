"""Inspecting a dataset's images for problems, such as unusable files, masks or low contrast.

`data scan` inspects every file. Before a run, only a sample is inspected.
"""

import logging
import os
import re
import shlex
import time
from collections import Counter
from collections.abc import Iterable
from contextlib import closing
from functools import partial
from itertools import chain, product
from typing import NamedTuple

import numpy as np

from mocofast.base import outages
from mocofast.base.errors import UsageError
from mocofast.base.urls import is_url
from mocofast.data.config import DataConfig
from mocofast.data.decode import picture_of
from mocofast.data.images.arrays import SET_CHANNELS
from mocofast.data.images.contrast import Contrast, ContrastTally, measure
from mocofast.data.images.errors import NEEDS_A_DATASET, NEEDS_AN_EXTRA, UnusableImage
from mocofast.data.index.changes import check_shards
from mocofast.data.index.index import Index
from mocofast.data.parallel.workers import map_in_threads
from mocofast.data.readers.kinds import is_annotation, is_image, splits_among
from mocofast.data.readers.records import describe_ignored
from mocofast.data.sampling.order import random_order
from mocofast.data.source import Source
from mocofast.data.unusable import Unusable, is_mostly_unusable

log = logging.getLogger(__name__)

SAMPLED_FILES = 64
_FEWEST_SAMPLED, _SECONDS_TO_SAMPLE, _THREADS = 16, 3.0, 4
_SECONDS_TO_SEARCH = 3.0
_MOST_SPLITS, _MOST_VALUES_OF_A_MASK = 4, 48
# Sentinel and Landsat end the name of a single band's file with `_B04.tif`, `_B8A_20m.tif`,
# `_VV.tif` or the like.
_BAND_NAME = re.compile(r"(?<![^\W_])(B\d\d?|B8A|[Bb]and_?\d\d?|[VH]{2})(_\d+m)?\.\w+$")


class Described(NamedTuple):
    """What the inspection of one usable image found."""

    path: str
    kind: str
    height: int
    width: int
    contrast: Contrast
    remark: str
    is_named_like_a_mask: bool
    is_a_mask: bool  # The file is named like a mask, and has as few distinct values as one.
    # The file is grey, and the other bands of its image are in neighbouring files.
    is_one_band: bool


def describe(
    source: Source, config: DataConfig, sample: int, data: bytes | UnusableImage | None = None
) -> Described | Unusable:
    """Decode one sample, and return its properties or the reason why it is unusable.

    `data` is the result of reading the file, if the caller has already done that.
    """
    try:
        if isinstance(data, UnusableImage):
            raise data
        data = data or outages.retrying(partial(source.read, sample), outages.LISTING_S)
        picture = picture_of(data, config)
    except UnusableImage as error:
        return Unusable(sample, source.path(sample), str(error))
    height, width, _ = picture.pixels.shape
    contrast = measure(picture.pixels, picture.deep, config.value_range)
    like_a_mask = _is_named_like_a_mask(source.name(sample))
    is_a_mask = like_a_mask and len(np.unique(picture.pixels)) <= _MOST_VALUES_OF_A_MASK
    is_one_band = "L" in picture.kind.split() and _has_sibling_band(source, sample)
    path, kind, remark = source.path(sample), picture.kind, picture.remark
    return Described(
        path, kind, height, width, contrast, remark, like_a_mask, is_a_mask, is_one_band
    )


def _has_sibling_band(source: Source, sample: int) -> bool:
    """Return whether the previous or next file is, by its name, another band of the same scene."""
    name = source.name(sample)
    if not _BAND_NAME.search(name):
        return False
    neighbours = (source.name(n) for n in (sample - 1, sample + 1) if 0 <= n < len(source))
    scene = _BAND_NAME.sub("", name)
    return any(other != name and _BAND_NAME.sub("", other) == scene for other in neighbours)


def _is_named_like_a_mask(name: str) -> bool:
    """Return whether a file's name suggests a segmentation mask: `masks/1.png` or `1_mask.png`."""
    *folders, file = name.split("/")
    later_words = re.split(r"[._-]", os.path.splitext(file)[0])[1:]
    return any(map(is_annotation, [*folders[-2:], *later_words[-1:]]))


class Survey:
    """A tally of the inspected images, which gives the warnings and errors about a dataset."""

    def __init__(self, config: DataConfig) -> None:
        self.kinds, self.sizes = Counter[str](), Counter[tuple[int, int]]()
        self.contrast = ContrastTally(config.value_range)
        self.unusable: list[Unusable] = []
        self._remarks = Counter[str]()
        self._is_rgb = config.channels == 3
        self._named_like_masks = self._masks = self._single_bands = 0
        self._a_mask = self._a_single_band = ""  # The path of one example of each, for messages.

    def __len__(self) -> int:
        return self.contrast.count + len(self.unusable)

    def add(self, result: Described | Unusable) -> None:
        if isinstance(result, Unusable):
            self.unusable.append(result)
            return
        self.kinds[result.kind] += 1
        self.sizes[result.width, result.height] += 1
        self.contrast.add(result.contrast, result.path)
        self._named_like_masks += result.is_named_like_a_mask
        self._masks += result.is_a_mask
        self._single_bands += result.is_one_band
        if result.is_a_mask:
            self._a_mask = self._a_mask or result.path
        if result.is_one_band:
            self._a_single_band = self._a_single_band or result.path
        if result.remark:
            self._remarks[result.remark] += 1

    def fault(self, noun: str) -> str | None:
        """Return a message that says why a new run must not train on these images, or None.

        `noun` is what the message calls the images, such as "sampled images".
        """
        contrast = self.contrast
        # With one channel, the user has said that each file is a grey image.
        if self._is_rgb and (fault := self._files_of_bands(noun)):
            return fault
        if fault := self._masks_among_images(noun):
            return fault
        if contrast.mixed_scales() or contrast.needs_a_range() or contrast.is_blank():
            return " ".join(contrast.findings(noun))
        return None

    def notes(self, noun: str, range_fault: str | None = None) -> list[str]:
        """Return the warnings about the inspected images, which the text calls `noun`.

        Advice on the value range, including `range_fault`, is left out if the files seem to be the
        wrong ones altogether, such as masks or single bands.
        """
        counts, masks = dict(self._remarks), self._masks_among_images(noun)
        if not masks and self._is_a_part(self._named_like_masks):
            counts["are named like masks, but are used as images"] = self._named_like_masks
        remarks = [f"{count:,} of {len(self):,} {noun} {text}." for text, count in counts.items()]
        first = self._files_of_bands(noun) or masks or range_fault
        return [*([first] if first else self.contrast.findings(noun)), *remarks]

    def _is_a_part(self, count: int) -> bool:
        """Return whether `count` is between 10% and 90% of the inspected files.

        Only such a share suggests masks that are mixed in by mistake. A few files with a mask's
        name are a coincidence, and if nearly all files have one, the user intends it.
        """
        return 0.1 <= count / len(self) <= 0.9

    def _masks_among_images(self, noun: str) -> str | None:
        if not (self._is_a_part(self._masks) and 2 * self._masks > self._named_like_masks):
            return None
        return (
            f"{self._masks:,} of {len(self):,} {noun} are masks by their names and their few "
            f"values, such as {self._a_mask}. Give the folder of the images alone, a pattern that "
            "matches only them, or a list."
        )

    def _files_of_bands(self, noun: str) -> str | None:
        if 2 * self._single_bands <= len(self):
            return None
        return (
            f"{self._single_bands:,} of {len(self):,} {noun} are single bands by their names, such "
            f"as {self._a_single_band}, and each file counts as a whole image. Save each image's "
            f"bands in one TIFF, or join them in Python: {NEEDS_A_DATASET}."
        )


def listing_notes(index: Index) -> list[str]:
    """Return the warnings that follow from the dataset's file listing, with no image read."""
    notes, classes, where = list(index.stored["notes"]), index.labels.classes, index.location
    if index.ignored:
        notes.append(f"{where} has {len(index):,} images. {describe_ignored(index.ignored)}")
    if len(classes) <= _MOST_SPLITS and splits_among(classes):
        notes.append(
            f"The classes of {where} are {', '.join(classes)}. "
            "Did you mean only one of those folders?"
        )
    if len(classes) == len(index) > SAMPLED_FILES:
        notes.append(f"Each image of {where} has a class of its own. Are those row numbers?")
    if doubt := index.labels.doubt:
        notes += [f"No classes are taken from {where}. {doubt[0]}", *doubt[1:]]
    return [note.rstrip() for note in notes]


def index_notes(index: Index) -> list[str]:
    """Return warnings about shards that have changed since indexing, and then the `listing_notes`.

    A shard whose images have been rewritten raises an error instead.
    """
    changes = outages.retrying(partial(check_shards, index), outages.LISTING_S)
    return [*changes, *listing_notes(index)]


def show_notes(notes: Iterable[str]) -> None:
    for note in notes:
        log.warning(note, extra={"label": "note"})


def check_dataset(
    source: Source, config: DataConfig, refuse_flat: bool = True, range_fault: str | None = None
) -> None:
    """Inspect a sample of the files, log any warnings, and raise UsageError for an unfit dataset.

    Without `refuse_flat`, low contrast, masks and single bands only give warnings. `range_fault`
    describes a problem with a measured value range that the caller uses anyway.
    """
    if isinstance(source, Index):
        show_notes(index_notes(source))
    survey, where = survey_files(source, config), source.location
    if refuse_flat and (fault := survey.fault("sampled images")):
        raise UsageError(f"In {where}, {fault}")
    show_notes(f"In {where}, {note}" for note in survey.notes("sampled images", range_fault))
    probes = Counter(filter(None, source.fingerprint["probes"]))
    if probes.total() >= _FEWEST_SAMPLED and 2 * max(probes.values()) > probes.total():
        show_notes([f"Most sampled files of {where} are one image, perhaps a placeholder."])


def sampled(source: Source) -> list[int]:
    """Return the sample numbers to inspect: a fixed random choice from the whole dataset."""
    positions = np.arange(min(SAMPLED_FILES, len(source)))
    return list(map(int, random_order(positions, len(source), seed=0, epoch=0)))


def survey_files(source: Source, config: DataConfig) -> Survey:
    """Inspect a sample of the dataset's files. Raise UsageError if too many of them are unusable.

    The inspection has a time limit, so slow storage or huge images make the sample smaller.
    """
    survey, deadline = Survey(config), time.monotonic() + _SECONDS_TO_SAMPLE
    results = map_in_threads(partial(describe, source, config), sampled(source), _THREADS)
    with closing(results):
        for result in results:
            survey.add(result)
            if len(survey) >= _FEWEST_SAMPLED and time.monotonic() > deadline:
                break
    # Files that each hold a stack of many images have a lower limit, because the arrays beside them
    # that look usable are really their labels.
    stacks = sum(NEEDS_A_DATASET in each.reason for each in survey.unusable)
    if stacks > max(1 / 3, config.max_unusable) * len(survey) or is_mostly_unusable(
        len(survey.unusable), len(survey), config.max_unusable
    ):
        raise UsageError(_why_unusable(source, survey))
    needy = [each for each in survey.unusable if NEEDS_AN_EXTRA in each.reason]
    # The run would stop at these files later, so it is better to stop at the start.
    if len(needy) > max(1, config.max_unusable * len(survey)):
        raise UsageError(f"{needy[0].path} cannot be read, like others: {needy[0].reason}")
    return survey


def _why_unusable(source: Source, survey: Survey) -> str:
    ((reason, _),) = Counter(each.reason for each in survey.unusable).most_common(1)
    example = next(each for each in survey.unusable if each.reason == reason)
    remedy = "" if NEEDS_A_DATASET in reason else source.how_to_list_unusable
    if SET_CHANNELS in reason:
        remedy = ""
        # If files differ in their number of bands, the advice to set `data.channels` would only
        # make the other files unusable.
        others = [e for e in survey.unusable if " band" in e.reason and e.reason != reason]
        if 10 * (len(others) + survey.kinds.total()) > len(survey):
            reason = reason.partition(". ")[0]
            remedy = (
                "Other files have another number of bands, and a run needs the same in all. "
                f"List the files of one kind, or {NEEDS_A_DATASET}."
            )
    is_missing = reason.startswith("cannot read") and not os.path.lexists(example.path)
    if is_missing and isinstance(source, Index) and not source.shards:
        remedy = _why_missing(source, source.name(example.sample))
    return (
        f"{len(survey.unusable)} of {len(survey)} sampled files of {source.location} are unusable, "
        f"such as {example.path} ({reason}). {remedy}"
    ).rstrip()


def _why_missing(index: Index, name: str) -> str:
    root = index.place.root
    if index.place.kind != "list":
        return "They were there when the run started. Restore them, or mount their storage."
    if re.match(r"[A-Za-z]:/", name):
        return "The list has paths of a Windows drive. Make them relative to the list's folder."
    if re.search("[\udc80-\udcff]", name):
        return "The list is not UTF-8 text. Save it so, as a list or as CSV UTF-8."
    if os.path.isabs(name):
        return "Mount their storage, or make the list's paths relative to its own folder."
    if not is_url(root) and (found := _search(name, root)):
        return found
    return f"The list's paths are taken relative to {root}. Say where they are with --data.root."


def _search(name: str, root: str) -> str | None:
    """Search near `root` for a missing file that an image list names, and advise on `data.root`.

    The list's `name` may lack leading folders or a suffix, or have an ID before it. Return None if
    no such file is found within the time limit.
    """
    endings = [f"/{name[match.end() :]}" for match in re.finditer(r"^|\s+", name)]
    deadline = time.monotonic() + _SECONDS_TO_SEARCH
    for folder, _, files in chain(*map(os.walk, (root, os.path.join(root, os.pardir), os.curdir))):
        for path in (
            os.path.abspath(os.path.join(folder, file)) for file in files if is_image(file)
        ):
            for ending, whole in product(endings, (path, os.path.splitext(path)[0])):
                if whole.endswith(ending):
                    lacks = "a folder" if whole == path else "a folder or a suffix"
                    return (
                        f"The list says {name}, and the file is {path}: its paths lack {lacks}. "
                        f"Set --data.root {shlex.quote(whole.removesuffix(ending))}."
                    )
        if time.monotonic() > deadline:
            break
    return None
