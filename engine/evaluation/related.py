"""Finding related images: those in one group, such as a patient, and those with identical bytes.

A network recognises a patient or a file far more easily than a class. So no image may be classified
with the help of its relatives, and all code that measures an accuracy finds them through this
module.
"""

import hashlib
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mocofast.data.randomness import Ints

# An image with copies in more groups than this is taken to be a blank frame or a placeholder, and
# does not connect those groups.
_MOST_GROUPS_JOINED = 3


class Relations(NamedTuple):
    """A family number and a group number for each image. Images that share either are related.

    A `family` is all images that are connected through groups and identical copies, so two patients
    who share a scan are one family. Error margins and cross-validation folds treat a family as one
    unit. The copies of a placeholder image, which occurs in many groups, form a family of their
    own, and only `group` ties each copy to the rest of its patient or clip.
    """

    family: Tensor
    group: Tensor

    @classmethod
    def of(cls, contents: Ints, groups: Ints) -> "Relations":
        """Return the relations among images, given each one's `content_key` and its group's key.

        A negative number in `groups` means that the image is in no group.
        """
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
        """Return a mask `[these images, other images]` that is true for each related pair."""
        return (self.family[:, None] == other.family) | (self.group[:, None] == other.group)

    def have_relatives_in(self, other: "Relations") -> Tensor:
        return torch.isin(self.family, other.family) | torch.isin(self.group, other.group)


def content_key(content: bytes) -> int:
    return int.from_bytes(hashlib.sha256(content).digest()[:8], signed=True)


def families_of_each_class(labels: Tensor, families: Tensor, classes: int) -> Tensor:
    """Return the number of distinct families of related images in each class.

    A class with only one family cannot be recognised without the help of a related image.
    """
    pairs = np.unique(torch.stack([labels, families]).numpy(), axis=1)
    return torch.from_numpy(np.bincount(pairs[0], minlength=classes))


def _lowest_connected(count: int, images: Ints, groups: Ints) -> Ints:
    """Return, for each of `count` images, the lowest image number in its connected component.

    Image `images[i]` is a member of the group `groups[i]`, and members of a group are connected.
    """
    lowest, group = np.arange(count), np.unique(groups, return_inverse=True)[1]
    while True:
        lowest_of_group, merged = np.full(len(group), count), lowest.copy()
        np.minimum.at(lowest_of_group, group, lowest[images])
        for members in images, lowest[images]:
            np.minimum.at(merged, members, lowest_of_group[group])
        if np.array_equal(merged[merged], lowest):
            return lowest
        lowest = merged[merged]
