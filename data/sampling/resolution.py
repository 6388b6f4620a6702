"""How far an image can be reduced before its views lose detail.

The answer depends on the image's size and on the recipe, but not on the crops that a step draws.
So one reduced copy serves every epoch, and gives the same views whether it was cached or not.
"""

from dataclasses import dataclass

import numpy as np

from mocofast.data.randomness import Ints
from mocofast.data.sampling.augment import MAX_ASPECT
from mocofast.data.sampling.views import ViewGroup


@dataclass(frozen=True)
class Resolution:
    """The smallest possible crop keeps `oversampling` times its view's pixels per side."""

    groups: tuple[ViewGroup, ...]
    oversampling: float

    def factors(self, sizes: Ints) -> Ints:
        """Return by how much each of the `[images, 2]` sizes is divided.

        The factors are powers of two, since a JPEG decodes fastest at those scales.
        """
        spare = np.full(len(sizes), np.inf)
        for group in self.groups:
            smallest_crop = np.sqrt(sizes.prod(1) * group.recipe.min_area / MAX_ASPECT)
            shorter_side = np.minimum(smallest_crop, sizes.min(1))  # A panorama's crops span it.
            spare = np.minimum(spare, shorter_side / (self.oversampling * group.size))
        _, exponents = np.frexp(np.maximum(spare, 1))
        factors: Ints = np.left_shift(1, exponents - 1, dtype=np.int64)
        return factors

    def factor(self, height: int, width: int) -> int:
        return int(self.factors(np.array([[height, width]]))[0])
