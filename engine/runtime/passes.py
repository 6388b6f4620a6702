"""The shapes in which a step calls its backbones. They follow from what the method declares."""

from typing import NamedTuple

from mocofast.engine.config import Config


class Pass(NamedTuple):
    """One call, on one rank. `images` and `group_size` count what the backbone takes as images."""

    images: int
    size: int
    group_size: int
    is_trained: bool


def backbone_passes(config: Config, ranks: int) -> list[Pass]:
    """Return the query encoder's pass for each entry of the views, and then any key encoder's."""
    method, views = config.moco.method, config.moco.views
    images, group = config.images_at_a_time(ranks), config.images_in_a_group(ranks)
    counts = [crops.count for crops in method.views.values()]
    counts[0] = views * (2 if method.keys_from == "query encoder" else 1)  # The keys go along.
    cut = method.patches_a_side
    passes = [
        Pass(count * images * cut**2, size // cut, group * cut**2, is_trained=True)
        for count, size in zip(counts, config.crop_sizes(config.view_size), strict=True)
    ]
    if method.keys_from == "momentum encoder":
        passes.append(Pass(views * images, config.view_size, group, is_trained=False))
    return passes


def work_in_passes(config: Config) -> float:
    """Return an image's work in forward passes of one whole view. A backward pass counts as two."""
    passes = backbone_passes(config, 1)
    pixels = sum(each.images * each.size**2 * (3 if each.is_trained else 1) for each in passes)
    return pixels / (config.images_at_a_time(1) * config.view_size**2)
