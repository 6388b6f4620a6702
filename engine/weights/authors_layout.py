"""Converting to and from the checkpoints of the MoCo v1 and v2 authors (facebookresearch/moco).

ours                     theirs, in `state_dict`
query.backbone.NAME      module.encoder_q.NAME
query.head.0.weight      module.encoder_q.fc.0.weight, or in v1 module.encoder_q.fc.weight
key.*                    module.encoder_k.*
queue [K, C]             module.queue [C, K]
queue_oldest             module.queue_ptr
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from mocofast.engine.config import Config
from mocofast.engine.weights.networks import Source
from mocofast.engine.weights.pretrained import Pretrained, is_counter, with_prefix_removed
from mocofast.engine.weights.state_dicts import any_resnet

_ENCODERS = {"query": "encoder_q.", "key": "encoder_k."}


def from_authors_layout(state: Mapping[str, Tensor], epochs: int, source: Source) -> Pretrained:
    """Convert the state dict of an official MoCo v1 or v2 checkpoint into a `Pretrained`.

    The names in `state` must not have the `module.` prefix. The authors' files hold no config, so
    it is inferred from the tensors.
    """
    tensors = {
        f"{role}.{_our_name(name)}": tensor
        for role, prefix in _ENCODERS.items()
        for name, tensor in with_prefix_removed(state, prefix).items()
        if not is_counter(name)
    }
    if "queue" in state and "queue_ptr" in state:
        tensors |= {"queue": state["queue"].T, "queue_oldest": state["queue_ptr"].squeeze()}

    backbone = any_resnet(with_prefix_removed(state, _ENCODERS["query"]), source)
    if "query.head.0.bias" not in tensors or not backbone.tensors.keys() <= tensors.keys():
        return backbone
    is_v2, model = "query.head.2.bias" in tensors, backbone.config.model
    dim = len(tensors["query.head.2.bias" if is_v2 else "query.head.0.bias"])
    sizes = {"model.arch": model.arch, "model.stem": model.stem, "moco.dim": dim}
    sizes["data.channels"] = backbone.config.data.channels
    config = Config.preset("v2" if is_v2 else "v1").override(sizes)
    account = f"Took a MoCo {model.arch} and its head from the query encoder of {source.file}."
    return Pretrained(config, tensors, epochs, account)


def to_authors_layout(pretrained: Pretrained) -> dict[str, Any]:
    """Return the content of a checkpoint in the official MoCo v1 and v2 format.

    It includes the key encoder, the queue and SGD's state, where `pretrained` has them.
    """
    model, tensors = pretrained.config.model, pretrained.tensors
    state = {}
    for role, prefix in _ENCODERS.items():
        if role == "query" or pretrained.weights(role):
            for name, tensor in pretrained.encoder(role).state_dict().items():
                state[f"module.{prefix}{_their_name(name, model.head)}"] = tensor
    if "queue" in tensors:
        # The authors' queue cannot wrap inside a batch, so it is rotated to start at its oldest
        # key.
        queue = tensors["queue"].roll(-int(tensors["queue_oldest"]), 0)
        state["module.queue"] = queue.float().T.contiguous()
        state["module.queue_ptr"] = torch.zeros(1, dtype=torch.int64)
    content = {"epoch": pretrained.epochs_done, "arch": model.resnet, "state_dict": state}
    if pretrained.weights("velocity") and pretrained.config.optim.name == "sgd":
        content["optimizer"] = _their_optimizer(pretrained)
    return content


def _our_name(name: str) -> str:
    if name in ("fc.weight", "fc.bias"):
        return name.replace("fc.", "head.0.")
    return name.replace("fc.", "head.") if name.startswith("fc.") else f"backbone.{name}"


def _their_name(name: str, head: str) -> str:
    return name.replace("head." if head == "mlp" else "head.0.", "fc.").removeprefix("backbone.")


def _their_optimizer(pretrained: Pretrained) -> dict[str, object]:
    """Return the state dict of the SGD optimizer, as the MoCo authors' code stores it.

    Their optimizer lists the query encoder's parameters, and then the key encoder's.
    """
    optim, velocity = pretrained.config.optim, pretrained.weights("velocity")
    query = dict(pretrained.encoder().named_parameters())
    in_place_of_key = pretrained.encoder().parameters()
    optimizer = torch.optim.SGD(
        [*query.values(), *in_place_of_key],
        lr=optim.lr,
        momentum=optim.momentum,
        weight_decay=optim.weight_decay,
    )
    for name, parameter in query.items():
        optimizer.state[parameter]["momentum_buffer"] = velocity[name]
    return optimizer.state_dict()
