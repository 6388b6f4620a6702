"""Which images a classifier got right, and the 95% confidence margins of its accuracy.

Related images, such as one patient's, tend to succeed and fail together, so the margins count such
a family as one observation. With no related images, the margins are those of Agresti and Coull's
interval for an accuracy, and of Agresti and Min's for a paired difference.
"""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

HIT, MISS, UNUSED = "1", "0", "-"
_Z = 1.96


@dataclass(frozen=True)
class Hits:
    """Whether a classifier got each image right. Its accuracies and margins are in percent."""

    marks: str  # `HIT`, `MISS` or `UNUSED` for each image.
    families: NDArray[np.int64]  # For each image, an ID that its related images share.
    # True if neither the images nor their relatives served to classify other images.
    held_out: bool
    checksum: int = 0  # Identifies the images. Only results with equal checksums are comparable.

    @property
    def images(self) -> int:
        return len(self.marks) - self.marks.count(UNUSED)

    @property
    def family_count(self) -> int:
        return len(np.unique(self.families[~_are(self.marks, UNUSED)]))

    @property
    def top1(self) -> float:
        return 100 * self.marks.count(HIT) / self.images

    @property
    def margin(self) -> float:
        used = ~_are(self.marks, UNUSED)
        return self._margin(_are(self.marks, HIT), used, imagined={0: 2, 1: 2})

    def change_since(self, before: str) -> tuple[float, float]:
        """Return the gain in accuracy over `before`, and its 95% margin, in percentage points.

        `before` holds the `marks` of an earlier measurement on the same images.
        """
        used = ~(_are(self.marks, UNUSED) | _are(before, UNUSED))
        gains = _are(self.marks, HIT).astype(np.int64) - _are(before, HIT)
        margin = self._margin(gains, used, imagined={-1: 0.5, 0: 1, 1: 0.5})
        return 100 * int(gains[used].sum()) / max(1, int(used.sum())), margin

    def _margin(
        self,
        values: NDArray[np.int64 | np.bool_],
        used: NDArray[np.bool_],
        imagined: dict[int, float],
    ) -> float:
        """Return the cluster-robust 95% margin of the mean of the `used` values, in percent.

        `imagined` maps a value to a number of made-up families with that value, which are added to
        the real ones. They keep the margin above zero when all real families agree.
        """
        family = np.unique(self.families[used], return_inverse=True)[1]
        sizes, sums = np.bincount(family), np.bincount(family, values[used])
        typical = max(1, (sizes**2).sum() / max(1, sizes.sum()))
        weights = np.append(np.ones(len(sizes)), list(imagined.values()))
        sizes = np.append(sizes, np.full(len(imagined), typical))
        sums = np.append(sums, typical * np.array(list(imagined)))
        images = weights @ sizes
        variance = weights @ (sums - sizes * (weights @ sums) / images) ** 2 / images**2
        # Using an image as both a kNN query and a neighbour can at most double the variance.
        return 100 * _Z * math.sqrt(variance * (1 if self.held_out else 2))


def _are(marks: str, mark: str) -> NDArray[np.bool_]:
    found: NDArray[np.bool_] = np.frombuffer(marks.encode(), np.uint8) == ord(mark)
    return found


def marks_of(count: int, places: NDArray[np.int64], are_right: NDArray[np.bool_]) -> str:
    """Return a string with one mark for each of `count` images: `HIT`, `MISS` or `UNUSED`.

    Only the images at the indices `places` were classified, with the results `are_right`.
    """
    marks = np.full(count, UNUSED)
    marks[places] = np.where(are_right, HIT, MISS)
    return "".join(marks)
