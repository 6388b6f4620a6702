"""Which images are related: those of one group, and those with the same content.

A network recognises a patient or a file far more easily than a class. So no accuracy may rest on
an image's relatives, and all that measures one asks this module who they are.
"""

import hashlib
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mocofast.data.randomness import Ints

# An image that turns up in more groups is a blank frame or a placeholder, and does not join them.
_MOST_GROUPS_JOINED = 3


class Relations(NamedTuple):
    """Two numbers for each image. Images are related if they share either.

    A `family` is all that is connected through groups and copies: two patients who share a scan
    are one family. Margins and folds count families. A placeholder's copies are a family of their
    own, and only `group` ties each of them to the rest of its patient or clip.
    """

    family: Tensor
    group: Tensor

    @classmethod
    def of(cls, contents: Ints, groups: Ints) -> "Relations":
        """From each image's `content_key`, and its group's key or a negative number."""
        _, first, inverse = np.unique(contents, return_index=True, return_inverse=True)
        original, has_group = first[inverse], groups >= 0
        memberships = np.unique(np.stack([original, groups])[:, has_group], axis=1)
        groups_of_original = np.bincount(memberships[0], minlength=len(contents))
        links = memberships[:, groups_of_original[memberships[0]] <= _MOST_GROUPS_JOINED]
        family = _lowest_connected(len(contents), *links)[original]
        return cls(*map(torch.from_numpy, (family, np.where(has_group, groups, -1 - family))))

    def at(self, rows: Tensor | slice) -> "Relations":
        return Relations(self.family[rows], self.group[rows])

    def to(self, device: torch.device) -> "Relations":
        return Relations(self.family.to(device), self.group.to(device))

    def pairs_with(self, other: "Relations") -> Tensor:
        """Return `[these, others]`: whether the two images are related."""
        return (self.family[:, None] == other.family) | (self.group[:, None] == other.group)

    def have_relatives_in(self, other: "Relations") -> Tensor:
        return torch.isin(self.family, other.family) | torch.isin(self.group, other.group)


def content_key(content: bytes) -> int:
    return int.from_bytes(hashlib.sha256(content).digest()[:8], signed=True)


def families_of_each_class(labels: Tensor, families: Tensor, classes: int) -> Tensor:
    """Count them. A class with one family cannot be recognised without a relative's help."""
    pairs = np.unique(torch.stack([labels, families]).numpy(), axis=1)
    return torch.from_numpy(np.bincount(pairs[0], minlength=classes))


def _lowest_connected(count: int, images: Ints, groups: Ints) -> Ints:
    """Return, for each of `count` images, the lowest one that these memberships connect it to."""
    lowest, group = np.arange(count), np.unique(groups, return_inverse=True)[1]
    while True:
        lowest_of_group, merged = np.full(len(group), count), lowest.copy()
        np.minimum.at(lowest_of_group, group, lowest[images])
        for members in images, lowest[images]:
            np.minimum.at(merged, members, lowest_of_group[group])
        if np.array_equal(merged[merged], lowest):
            return lowest
        lowest = merged[merged]
