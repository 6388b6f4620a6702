"""Groups of views. A group is the views of an image that share a size and an augmentation recipe.

The views of one group are loaded into one tensor.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from mocofast.data.config import AugmentConfig


@dataclass(frozen=True, kw_only=True)
class ViewGroup:
    name: str = "whole"
    count: int = 2
    size: int
    recipe: AugmentConfig = field(default_factory=AugmentConfig)
    max_area: float = 1.0

    @property
    def is_bicubic(self) -> bool:
        return self.recipe.interpolation == "bicubic"


def suited_to(channels: int, recipe: AugmentConfig) -> AugmentConfig:
    """Return the augmentation recipe, with saturation and hue jitter off unless images are RGB."""
    return recipe if channels == 3 else replace(recipe, saturation=0.0, hue=0.0)


def with_places(groups: Sequence[ViewGroup]) -> Iterator[tuple[ViewGroup, slice]]:
    """Yield each group of views with the slice that it occupies among all the views of an image."""
    start = 0
    for group in groups:
        yield group, slice(start, start + group.count)
        start += group.count


def group_of_each_view(groups: Sequence[ViewGroup]) -> list[ViewGroup]:
    return [group for group in groups for _ in range(group.count)]
