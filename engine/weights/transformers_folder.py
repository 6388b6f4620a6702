"""Loading a transformers model folder: `config.json`, weights and `preprocessor_config.json`."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch

from mocofast.base.errors import UsageError
from mocofast.engine.config import Config
from mocofast.engine.models.transformers_families import supported_family
from mocofast.engine.models.transformers_model import (
    TransformersBackbone,
    arch_of,
    config_of,
    library,
)
from mocofast.engine.weights.hub import DESCRIPTION
from mocofast.engine.weights.networks import Source
from mocofast.engine.weights.pretrained import Pretrained, is_counter
from mocofast.engine.weights.transformers_processor import read_processor
from mocofast.engine.weights.weight_files import named_tensors, read_weights, stated_settings


def is_transformers_folder(folder: Path) -> bool:
    with suppress(OSError, ValueError, TypeError):
        described = json.loads((folder / DESCRIPTION).read_bytes())
        return "model_type" in described and "architecture" not in described
    return False


def from_transformers_folder(source: Source) -> Pretrained:
    """Load the backbone in a transformers model folder, with the input that its processor expects.

    transformers itself finds the backbone among the tensors, and converts its own older names.
    """
    folder = source.file.parent
    described = json.loads((folder / DESCRIPTION).read_bytes())
    family, channels = supported_family(described["model_type"]), described.get("num_channels", 3)
    with quiet_transformers():
        expected = read_processor(folder, family, channels)
    arch = arch_of(described, expected.is_bgr)
    settings = expected.settings | stated_settings(described)
    config = Config().override(settings | {"model.arch": arch, "data.channels": channels})

    theirs, state = (
        config_of(arch, channels),
        source.select(named_tensors(read_weights(source.file))),
    )
    with quiet_transformers(), torch.random.fork_rng(devices=[]):
        model, found = (
            library()
            .MODEL_MAPPING[type(theirs)]
            .from_pretrained(
                None,
                config=theirs,
                state_dict=state,
                dtype=torch.float32,
                output_loading_info=True,
                ignore_mismatched_sizes=True,
                use_kernels=False,  # Its kernels would be code downloaded from the hub.
            )
        )
    backbone = TransformersBackbone(model, arch)
    unfilled = {*found["missing_keys"], *(name for name, *_ in found["mismatched_keys"])}
    if odd := sorted(name for name in unfilled & model.state_dict().keys() if not is_counter(name)):
        raise UsageError(
            f"{source} is not the model that its {DESCRIPTION} describes: {len(odd)} tensors are "
            f"missing or have another shape, such as {odd[0]}."
        )
    loaded = backbone.state_dict(prefix="query.backbone.")
    tensors = {name: tensor for name, tensor in loaded.items() if not is_counter(name)}
    account = f"Took a {arch}'s {len(tensors)} tensors from {source}."
    return Pretrained(config, tensors, account=account).with_note_on_normalisation()


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """Silence the progress bars and warnings of transformers, for the length of the block.

    Otherwise it would list the tensors of an unused classifier, among other things.
    """
    logging = library().utils.logging
    level, has_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if has_bars:
            logging.enable_progress_bar()
