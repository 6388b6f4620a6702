"""Reading a segmentation dataset, whose `images/` and `masks/` are paired by their file stems."""

import logging
import os
import unicodedata
from collections import defaultdict
from collections.abc import Iterator
from copy import copy
from dataclasses import replace
from itertools import chain

import numpy as np

from mocofast.base.console import track
from mocofast.base.errors import UsageError
from mocofast.data.config import DataConfig
from mocofast.data.decode import Pixels, picture_of
from mocofast.data.images.errors import UnusableImage
from mocofast.data.index.cache import open_index
from mocofast.data.labels.masks import IGNORED, Colour, Mask, read_mask
from mocofast.data.source import Source
from mocofast.data.survey import check_dataset
from mocofast.data.unusable import Unusable, UnusableTally
from mocofast.engine.evaluation.related import content_key

log = logging.getLogger(__name__)

_MOST_CLASSES = 1000
_MOST_NAMED = 10


def images_in(folder: str) -> str:
    return os.path.join(folder, "images")


class MaskedImages:
    """A segmentation dataset: the images in `folder/images`, with their masks in `folder/masks`.

    The constructor reads every image and its mask once, so that faults are reported before any
    work. A missing or faulty mask raises `UsageError`, and an unusable image is left out.
    """

    def __init__(self, folder: str, config: DataConfig, like: "MaskedImages | None" = None) -> None:
        """Any palette must give each class the same colour as in the set `like`."""
        self._config = config = replace(config, group_column="")
        try:
            self.images = open_index(images_in(folder), config)
            self._masks = open_index(os.path.join(folder, "masks"), config)
        except UsageError as error:
            layout = f"{folder} must hold `images/` and `masks/`, with equal stems in both."
            raise UsageError(layout, *error.args) from error
        check_dataset(self.images, config)
        self._problems: list[str] = []
        self._mask_of = self._paired()
        self._refuse_problems()

        self.samples: list[int] = []  # The sample numbers of the usable images.
        self._classes_of: dict[int, set[int]] = {}
        self._content_of: dict[int, int] = {}
        self._colours: dict[int, tuple[Colour, str]] = dict(like._colours) if like else {}
        self._tally = UnusableTally(self.images, config.max_unusable)
        for sample in track(range(len(self.images)), "checking masks", len(self.images)):
            self._check(sample)
            if len(self._problems) > _MOST_NAMED:
                break
        self._refuse_problems()
        if not 2 <= len(self.classes) <= _MOST_CLASSES:
            raise UsageError(
                f"The masks of {folder} have {len(self.classes):,} classes, and need 2 to "
                f"{_MOST_CLASSES:,}. The number {IGNORED} marks pixels with no class, so a mask of "
                "two classes must hold 0 and 1."
            )

    def __len__(self) -> int:
        return len(self.samples)

    @property
    def classes(self) -> set[int]:
        return set().union(*(self._classes_of[sample] for sample in self.samples))

    def without_copies_of(self, val: "MaskedImages") -> "MaskedImages":
        """Return a copy without the images that are also in `val`, which a probe could memorise."""
        rest, of_val = copy(self), set(val._content_of.values())
        rest.samples = [each for each in self.samples if self._content_of[each] not in of_val]
        if not rest.samples:
            raise UsageError(
                f"Every image of {self.images.location} is also in {val.images.location}, so the "
                "probe would be tested on what it has learnt by heart. Give separate images."
            )
        if copies := len(self) - len(rest):
            log.info(f"{copies:,} training images are also validation images, and are left out.")
        return rest

    def files(self) -> Iterator[str]:
        return chain(self.images.files(), self._masks.files())

    def picture(self, sample: int) -> Pixels:
        return picture_of(_content(self.images, sample), self._config).pixels

    def mask(self, sample: int) -> Mask:
        return read_mask(_content(self._masks, self._mask_of[sample]), self._config.max_pixels)

    def _paired(self) -> list[int]:
        masks_of_stem = defaultdict(list)
        for number in range(len(self._masks)):
            masks_of_stem[_stem(self._masks.name(number))].append(number)
        found = [masks_of_stem[_stem(self.images.name(n))] for n in range(len(self.images))]
        for sample, masks in enumerate(found):
            if len(masks) != 1:
                names = " and ".join(map(self._masks.name, masks))
                problem = f"has several masks, {names}," if masks else "has no mask"
                self._problems.append(
                    f"{self.images.path(sample)} {problem} in {self._masks.location}."
                )
        return [masks[0] for masks in found if masks]

    def _check(self, sample: int) -> None:
        path, mask_path = self.images.path(sample), self._masks.path(self._mask_of[sample])
        try:
            picture = self.picture(sample)
        except UnusableImage as error:
            log.warning(f"{path} is unusable ({error}), and is left out.")
            self._tally.add([Unusable(sample, path, str(error))])
            return self._tally.refuse_too_many()
        try:
            classes, colours = self.mask(sample)
        except UnusableImage as error:
            return self._problems.append(f"{mask_path} is no usable mask: {error}.")
        height, width, _ = picture.shape
        if classes.shape != (height, width):
            self._problems.append(
                f"{mask_path} has {classes.shape[1]} x {classes.shape[0]} pixels, and its image "
                f"has {width} x {height} when it is upright."
            )
        for number, colour in colours.items():
            usual, first_path = self._colours.setdefault(number, (colour, mask_path))
            if colour != usual:
                self._problems.append(
                    f"{mask_path} has another colour for index {number} than {first_path}, so "
                    "either the indices or the colours could be the classes. Use one palette."
                )
                break
        self.samples.append(sample)
        self._classes_of[sample] = set(np.unique(classes).tolist()) - {IGNORED}
        self._content_of[sample] = content_key(picture.tobytes())

    def _refuse_problems(self) -> None:
        if self._problems:
            more = ["There are more."] if len(self._problems) > _MOST_NAMED else []
            raise UsageError("Some masks cannot be used:", *self._problems[:_MOST_NAMED], *more)


def _stem(name: str) -> str:
    """Return a file's name without its suffix, in Unicode's normal form NFC.

    It is normalised because macOS and Linux may store the same accented name in different ways.
    """
    return unicodedata.normalize("NFC", os.path.splitext(name)[0])


def _content(source: Source, sample: int) -> bytes:
    (content,) = source.wait_for([sample])
    if isinstance(content, UnusableImage):
        raise content
    return content
