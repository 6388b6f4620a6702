"""The supported families of Hugging Face transformers models, by their config's `model_type`.

transformers has no common way to get an image's features. Each family here is tested against its
own image processor and its own classifier, in tests/engine/weights/test_transformers_families.py.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from mocofast.base.errors import UsageError


class Family(NamedTuple):
    """The special handling that one family of transformers models needs.

    By default, a model's features are its `pooler_output`, or else its class token.
    """

    # Whether the features are the tokens' mean, as in the classifier of a model with no class
    # token.
    averages_tokens: bool = False
    without_randomness: Mapping[str, Any] = {}  # Config values that turn its random draws off.
    # The image processor class that all of the family's weights need, even if a folder names none.
    usual_processor: str = ""


FAMILIES = {
    "beit": Family(),
    "bit": Family(),
    "convnext": Family(),
    "convnextv2": Family(),
    "deit": Family(),
    "dinov2": Family(),
    "dinov2_with_registers": Family(),
    "dinov3_convnext": Family(),
    "dinov3_vit": Family(
        without_randomness=dict.fromkeys(
            ("pos_embed_shift", "pos_embed_jitter", "pos_embed_rescale")
        )
    ),
    "efficientnet": Family(),
    "focalnet": Family(),
    "ijepa": Family(averages_tokens=True),
    "mobilenet_v1": Family(),
    "mobilenet_v2": Family(),
    "mobilevit": Family(usual_processor="MobileViTImageProcessor"),
    "mobilevitv2": Family(usual_processor="MobileViTImageProcessor"),
    "regnet": Family(),
    "resnet": Family(),
    "swin": Family(),
    "swinv2": Family(),
    "vit": Family(),
    "vit_mae": Family(without_randomness={"mask_ratio": 0.0}),
    "vit_msn": Family(),
}


def supported_family(model_type: str) -> Family:
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        raise UsageError(
            f"transformers' {model_type!r} models are not supported, because their input and their "
            f"features have not been tested. Supported: {', '.join(FAMILIES)}.",
            "Use timm's version of the model, or wrap it in a module of your own that returns "
            "[N, features]. docs/own.md shows how.",
        )
    return FAMILIES[model_type]
