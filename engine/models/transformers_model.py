"""A model in transformers' format, named `transformers/TYPE(KEY=VALUE, ...)` after its config."""

import inspect
import json
import sys
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from mocofast.engine.models.timm_name import parse_arguments
from mocofast.errors import UsageError

PREFIX = "transformers/"
# Dropout that is no `nn.Dropout` would follow the generator, and no resume would be exact.
_NO_DROPOUT = ("drop_path_rate", "attention_probs_dropout_prob", "attention_dropout")
# `data.channels` states the first. The others choose outputs that are not used.
_NOT_IN_THE_NAME = {"num_channels", "stage_names", "out_features", "out_indices", *_NO_DROPOUT}


def library() -> Any:
    # transformers uses a package `kernels`, which a bare checkout's folder of that name would hide.
    checkout, path = Path(__file__).resolve().parents[2], list(sys.path)
    if (checkout / "kernels").is_dir():
        sys.path[:] = [entry for entry in path if Path(entry).resolve() != checkout]
    try:
        with suppress(ImportError):
            import_module("kernels")
        return import_module("transformers")
    except ImportError as error:
        raise UsageError(
            "This is a model of transformers, which needs: pip install 'mocofast[transformers]'"
        ) from error
    finally:
        sys.path[:] = path


def _usual_settings(model_type: str) -> dict[str, Any]:
    """Only the model's own keys. Those that all models have can name code to download."""
    transformers = library()
    is_known = model_type in transformers.CONFIG_MAPPING and "timm" not in model_type
    kind = transformers.CONFIG_MAPPING[model_type] if is_known else None
    if kind is None or kind.sub_configs or not hasattr(kind(), "num_channels"):
        version = transformers.__version__
        raise UsageError(f"{model_type!r} is no plain image backbone in transformers {version}.")
    shared = transformers.PretrainedConfig().to_dict()
    own = {key: value for key, value in kind().to_dict().items() if key not in shared}
    usual: dict[str, Any] = json.loads(json.dumps(own))
    return {
        key: value for key, value in usual.items() if key not in _NOT_IN_THE_NAME and key[0] != "_"
    }


def arch_of(described: dict[str, Any]) -> str:
    """From the content of a `config.json`."""
    usual = _usual_settings(model_type := described["model_type"])
    changed = sorted(key for key in usual if described.get(key, usual[key]) != usual[key])
    listed = ", ".join(f"{key}={described[key]!r}" for key in changed)
    return f"{PREFIX}{model_type}{listed and f'({listed})'}"


def config_of(arch: str, channels: int) -> Any:
    model_type, bracket, listed = arch.removeprefix(PREFIX).partition("(")
    arguments = parse_arguments(arch, bracket + listed) if bracket else {}
    if unknown := arguments.keys() - _usual_settings(model_type).keys():
        raise UsageError(f"{arch} sets {min(unknown)}, which is no part of that backbone.")
    config = library().AutoConfig.for_model(model_type, num_channels=channels, **arguments)
    config.update({key: 0.0 for key in _NO_DROPOUT if hasattr(config, key)})
    return config


class TransformersBackbone(nn.Module):
    """The model's `pooler_output`. Where that is one task's layer, as in ViT, its class token."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        if hasattr(getattr(model, "pooler", None), "dense"):
            model.pooler = None
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(not name.endswith("mask_token"))  # No patch is masked.
        resamples = "interpolate_pos_encoding" in inspect.signature(model.forward).parameters
        self._options = {"interpolate_pos_encoding": True} if resamples else {}

    @classmethod
    def of(cls, arch: str, channels: int) -> "TransformersBackbone":
        try:
            return cls(library().AutoModel.from_config(config_of(arch, channels)))
        except (TypeError, ValueError, RuntimeError, LookupError) as error:
            if isinstance(error, UsageError):
                raise
            raise UsageError(f"transformers cannot build {arch}: {error}") from error

    def forward(self, images: Tensor) -> Tensor:
        outputs = self.model(pixel_values=images, **self._options)
        pooled = getattr(outputs, "pooler_output", None)
        features: Tensor = outputs.last_hidden_state[:, 0] if pooled is None else pooled.flatten(1)
        return features
