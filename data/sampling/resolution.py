"""How far an image can be downscaled before the views cropped from it lose detail.

The answer depends on the image's size and on the augmentation recipe, but not on the crops that a
step draws. So one downscaled copy serves every epoch, and gives the same views whether it was
cached or not.
"""

import math
from dataclasses import dataclass

from mocofast.data.sampling.augment import MAX_ASPECT
from mocofast.data.sampling.views import ViewGroup


@dataclass(frozen=True)
class Resolution:
    """The rule for how far images are downscaled before their views are cropped.

    The smallest possible crop must keep at least `oversampling` times its view's pixels per side.
    """

    groups: tuple[ViewGroup, ...]
    oversampling: float

    def factor(self, height: int, width: int) -> int:
        """Return the factor by which both sides of an image of this size are downscaled.

        The factor is a power of two, since a JPEG decodes fastest at those scales.
        """
        spare = math.inf
        for group in self.groups:
            smallest_crop = math.sqrt(height * width * group.recipe.min_area / MAX_ASPECT)
            shorter_side = min(smallest_crop, height, width)  # A panorama's crops span its height.
            spare = min(spare, shorter_side / (self.oversampling * group.size))
        return 1 << (max(1, int(spare)).bit_length() - 1)
