"""The shapes in which a step calls its backbones."""

from typing import NamedTuple

from mocofast.engine.config import Config


class Pass(NamedTuple):
    """One call, on one rank. `images` and `group_size` count what the backbone takes as images."""

    images: int
    size: int
    group_size: int
    is_trained: bool


def query_pass(config: Config, ranks: int) -> Pass:
    views, traits = _key_pass(config, ranks), config.moco.traits
    patches = traits.patches_a_side**2
    images = views.images * patches * (2 if traits.trains_keys else 1)  # The keys go along.
    return Pass(images, views.size // traits.patches_a_side, views.group_size * patches, True)


def _key_pass(config: Config, ranks: int) -> Pass:
    images = config.moco.views * config.images_at_a_time(ranks)
    return Pass(images, config.view_size, config.images_in_a_group(ranks), False)


def backbone_passes(config: Config, ranks: int) -> list[Pass]:
    """The query encoder's, and any key encoder's."""
    keys = [_key_pass(config, ranks)] if config.moco.traits.has_key_encoder else []
    return [query_pass(config, ranks), *keys]
