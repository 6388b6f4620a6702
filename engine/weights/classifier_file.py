"""The file of a saved classifier: a backbone's state dict, a linear layer and the class names."""

from collections import OrderedDict
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from mocofast.base.errors import UsageError
from mocofast.engine.config import AnyConfig
from mocofast.engine.weights.input_settings import ENTRY, with_input_settings

_PART = "classifier"  # The key in the file's metadata under which the classifier is described.
# The linear layer takes the first of these names that the backbone does not use itself. The first
# is torchvision's.
_LAYER_NAMES = "fc", "classifier", "last_linear", "fc0"


class ClassifierLayer(NamedTuple):
    """The linear layer from a backbone's pooled features to the logits of the `classes`."""

    weight: Tensor
    bias: Tensor
    classes: list[str]

    def module(self) -> nn.Linear:
        layer = nn.Linear(self.weight.shape[1], len(self.classes), device="meta")
        layer.load_state_dict({"weight": self.weight, "bias": self.bias}, assign=True)
        return layer


def classifier_state(
    backbone: Mapping[str, Tensor], layer: ClassifierLayer, config: AnyConfig
) -> dict[str, Tensor]:
    """Return one state dict with the backbone and the classifier's layer, ready to be saved.

    Its metadata records the architecture, the class names and the input settings.
    """
    taken = {name.partition(".")[0] for name in backbone}
    name = next(name for name in _LAYER_NAMES if name not in taken)
    tensors = {**backbone, f"{name}.weight": layer.weight, f"{name}.bias": layer.bias}
    state = with_input_settings(OrderedDict((n, t.cpu()) for n, t in tensors.items()), config)
    described = {"arch": config.model.arch, "layer": name, "classes": layer.classes}
    vars(state)["_metadata"][ENTRY][_PART] = described
    return state


def read_classifier(content: Mapping[str, Any], file: object) -> tuple[str, ClassifierLayer] | None:
    """Return the backbone's architecture and the linear layer from a saved classifier's `content`.

    Return None if the content is not that of a classifier. `file` names it in an error message.
    """
    stated = getattr(content, "_metadata", {}).get(ENTRY)
    if not (isinstance(stated, dict) and _PART in stated):
        return None
    try:
        name, classes = stated[_PART]["layer"], list(map(str, stated[_PART]["classes"]))
        weight, bias = (content[f"{name}.{part}"].to(torch.float32) for part in ("weight", "bias"))
        if len(weight) == len(bias) == len(classes):
            return str(stated[_PART]["arch"]), ClassifierLayer(weight, bias, classes)
    except KeyError:  # The layer was removed from the file, which leaves a plain backbone.
        return None
    raise UsageError(f"{file} names {len(classes)} classes, and has weights for {len(weight)}.")
