"""The batch size and resolution of each forward pass through the backbones in a training step.

They follow from the views and the source of keys that the method declares.
"""

from typing import NamedTuple

from mocofast.engine.config import Config


class Pass(NamedTuple):
    """The shape of one forward pass through a backbone, on one rank.

    `size` is in pixels per side. `images` and `group_size` (of a BatchNorm group) count the
    backbone's inputs, so each patch counts as an image if the method cuts views into patches.
    """

    images: int
    size: int
    group_size: int
    is_trained: bool


def backbone_passes(config: Config, ranks: int) -> list[Pass]:
    """Return the forward passes through the backbones that one rank makes for a micro-batch.

    The query encoder has one for each group of views. A momentum encoder's pass, if any, comes
    last.
    """
    method, views = config.moco.method, config.moco.views
    images, group = config.images_at_a_time(ranks), config.images_in_a_group(ranks)
    counts = [crops.count for crops in method.views.values()]
    # If the query encoder also computes the keys, their views join its first pass.
    counts[0] = views * (2 if method.keys_from == "query encoder" else 1)
    cut = method.patches_a_side
    passes = [
        Pass(count * images * cut**2, size // cut, group * cut**2, is_trained=True)
        for count, size in zip(counts, config.crop_sizes(config.view_size), strict=True)
    ]
    if method.keys_from == "momentum encoder":
        passes.append(Pass(views * images, config.view_size, group, is_trained=False))
    return passes


def work_in_passes(config: Config) -> float:
    """Return the compute that training spends on an image, in forward passes of one full view.

    A backward pass counts as two forward passes.
    """
    passes = backbone_passes(config, 1)
    pixels = sum(each.images * each.size**2 * (3 if each.is_trained else 1) for each in passes)
    return pixels / (config.images_at_a_time(1) * config.view_size**2)
