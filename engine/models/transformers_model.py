"""Hugging Face transformers models as backbones, named `transformers/TYPE(KEY=VALUE, ...)`.

TYPE is the `model_type`, and the keys come from the model's config, with two exceptions.
`pooling='mean'` takes the mean of all tokens as the features, and `channel_order='bgr'` reverses
the colours before the model sees them. Both are part of the name, so that a stored run keeps the
features that it was trained on.
"""

import inspect
import json
import sys
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from mocofast.base.errors import UsageError
from mocofast.engine.models.feature_maps import STAGES
from mocofast.engine.models.timm_name import name_and_arguments
from mocofast.engine.models.transformers_families import FAMILIES, Family, supported_family

PREFIX = "transformers/"
# These are set to 0: dropout that is not an `nn.Dropout` would draw from torch's generator, and no
# resume would be exact.
_NO_DROPOUT = ("drop_path_rate", "attention_probs_dropout_prob", "attention_dropout")
# `data.channels` gives `num_channels`. The next three keys choose outputs that are not used.
_NOT_IN_THE_NAME = {"num_channels", "stage_names", "out_features", "out_indices", *_NO_DROPOUT}
_OUR_ARGUMENTS = {"pooling": "mean", "channel_order": "bgr"}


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
    """Return the default config values of a `model_type`, for the keys that `model.arch` may set.

    Keys that all transformers models share are left out, because they can name code to download.
    """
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


def arch_of(described: dict[str, Any], is_bgr: bool) -> str:
    """Return the `model.arch` name for a transformers model, given its parsed `config.json`."""
    usual = _usual_settings(model_type := described["model_type"])
    changed = {key: described[key] for key in usual if described.get(key, usual[key]) != usual[key]}
    return _name(model_type, changed | ({"channel_order": "bgr"} if is_bgr else {}))


def completed_arch(arch: str) -> str:
    """Return a transformers `model.arch` with `pooling='mean'` added, if its family needs that.

    Raise `UsageError` for a family of models that is not supported.
    """
    model_type, arguments = name_and_arguments(arch, PREFIX)
    return _name(model_type, arguments) if supported_family(model_type).averages_tokens else arch


def _name(model_type: str, arguments: dict[str, Any]) -> str:
    if supported_family(model_type).averages_tokens:
        arguments = {"pooling": "mean"} | arguments
    listed = ", ".join(f"{key}={value!r}" for key, value in sorted(arguments.items()))
    return f"{PREFIX}{model_type}{listed and f'({listed})'}"


def config_of(arch: str, channels: int) -> Any:
    """Return the transformers config for `arch`, with drop path and attention dropout turned off.

    The family's other random draws, such as MAE's masking, are turned off too. Any family is
    accepted, since a stored run may use one that new runs do not support.
    """
    model_type, arguments = name_and_arguments(arch, PREFIX)
    for key, only_value in _OUR_ARGUMENTS.items():
        if arguments.pop(key, only_value) != only_value:
            raise UsageError(
                f"In {arch}, {key} can only be {only_value!r}. Otherwise leave it out."
            )
    if unknown := arguments.keys() - _usual_settings(model_type).keys():
        raise UsageError(f"{arch} sets {min(unknown)}, which is no part of that backbone.")
    config = library().AutoConfig.for_model(model_type, num_channels=channels, **arguments)
    config.update({key: 0.0 for key in _NO_DROPOUT if hasattr(config, key)})
    config.update(dict(FAMILIES.get(model_type, Family()).without_randomness))
    return config


class TransformersBackbone(nn.Module):
    """A transformers model as a backbone: it maps normalised images to one feature vector each."""

    def __init__(self, model: Any, arch: str) -> None:
        super().__init__()
        self.model = model
        if hasattr(getattr(model, "pooler", None), "dense"):
            model.pooler = None  # Classifiers do not use this layer, and most weights lack it.
        for name, parameter in model.named_parameters():
            # No patch is masked, so a mask token would get no gradient.
            parameter.requires_grad_(not name.endswith("mask_token"))
        resamples = "interpolate_pos_encoding" in inspect.signature(model.forward).parameters
        self._options = {"interpolate_pos_encoding": True} if resamples else {}
        _, arguments = name_and_arguments(arch, PREFIX)
        self._averages_tokens = "pooling" in arguments
        self.takes_bgr = "channel_order" in arguments and model.config.num_channels == 3

    @classmethod
    def of(cls, arch: str, channels: int) -> "TransformersBackbone":
        try:
            return cls(library().AutoModel.from_config(config_of(arch, channels)), arch)
        except (TypeError, ValueError, RuntimeError, LookupError) as error:
            if isinstance(error, UsageError):
                raise
            raise UsageError(f"transformers cannot build {arch}: {error}") from error

    def forward(self, images: Tensor) -> Tensor:
        return self._pooled(self._outputs(images))

    def forward_maps(self, images: Tensor) -> tuple[Tensor, list[Tensor]]:
        """Return the pooled features, and the last stages' maps or a ViT's final patch tokens."""
        outputs = self._outputs(images, output_hidden_states=True)
        states = getattr(outputs, "reshaped_hidden_states", None) or outputs.hidden_states
        # The last state of each resolution is the output of a stage.
        maps = list({each.shape[2:]: each for each in states if each.ndim == 4}.values())
        if not maps:  # The class token and any registers come before the patches.
            rows, columns = (side // self.model.config.patch_size for side in images.shape[2:])
            patches = outputs.last_hidden_state[:, -rows * columns :]
            maps = [patches.unflatten(1, (rows, columns)).permute(0, 3, 1, 2)]
        return self._pooled(outputs), maps[-STAGES:]

    def _outputs(self, images: Tensor, **options: bool) -> Any:
        inputs = {"pixel_values": images.flip(1) if self.takes_bgr else images}
        if self.model.config.model_type == "vit_mae":
            inputs["noise"] = self._patch_numbers(images)
        return self.model(**inputs, **self._options, **options)

    def _pooled(self, outputs: Any) -> Tensor:
        pooled: Tensor | None = getattr(outputs, "pooler_output", None)
        tokens: Tensor = outputs.last_hidden_state
        if self._averages_tokens:
            return tokens.mean(1)
        return tokens[:, 0] if pooled is None else pooled.flatten(1)

    def _patch_numbers(self, images: Tensor) -> Tensor:
        """Return the patch indices 0, 1, 2, ... for each image, to pass to MAE as its `noise`.

        MAE sorts its patches by that noise even if it masks none, and this keeps them in order.
        """
        rows, columns = (side // self.model.config.patch_size for side in images.shape[2:])
        return torch.arange(rows * columns, device=images.device).expand(images.shape[0], -1)
