"""Loading a backbone from a plain state dict.

The state dict must have all of the backbone's tensors. Heads, such as a classifier, are left out.
"""

import math
import re
from collections.abc import Iterator, Mapping
from functools import cache, partial

import torch
from torch import Tensor, nn

from mocofast.base.errors import UsageError
from mocofast.engine.config import Config
from mocofast.engine.models.backbones import make_backbone
from mocofast.engine.models.resnet import ARCHITECTURES, ResNet
from mocofast.engine.weights.dino_layouts import PATCHES, with_authors_pooling, with_timms_names
from mocofast.engine.weights.networks import Source, find_network, with_named_layers
from mocofast.engine.weights.pretrained import (
    Pretrained,
    Shapes,
    build_unfilled,
    is_counter,
    shapes_of,
)

# The names of classifiers, and of the parts that self-supervised methods add for their loss.
_HEAD = re.compile(
    r"(fc\d*|heads?(_dist)?|classif(ier)?|last_linear|AuxLogits|aux_(head|classifier)"
    r"|(projection|prediction|contrastive|cls|dino|ibot|lm)_head|projector|predictor|prototypes"
    r"|decoder(_[a-z_]+)?|mask_token|queue(_ptr)?)(\..*)?"
)


def from_state_dict(
    state: Mapping[str, Tensor], source: Source, known: Config, other_size: int | None = None
) -> Pretrained:
    """Find the backbone in a plain state dict, and return it as a `Pretrained`.

    `known` holds the settings that the file and the user give. With `model.arch=auto`, the backbone
    must be one of our ResNets. If the tensors do not fit a model with a fixed input size, the
    resolution `other_size` is tried too.
    """
    state = with_named_layers(state, source)
    if known.model.arch == "auto" or known.model.resnet:
        return _resnet(state, source, known)
    config = known
    if not known.model.is_own:
        config = _with_stored_channels(state, _at_stored_size(state, known))
        config = with_authors_pooling(state, config)
    backbone = build_unfilled(partial(make_backbone, config), config)
    prefix, found = find_network(with_timms_names(state, backbone), backbone.state_dict(), source)
    found = without_heads(found, backbone)
    problem = mismatch(shapes_of(found), shapes_of(backbone.state_dict()))
    if problem and other_size and other_size != config.data.image_size:
        return from_state_dict(state, source, known.override({"data.image_size": other_size}))
    if problem:
        raise UsageError(
            f"{source} is no {config.model.arch} for {config.data.image_size} px: {problem}. "
            "Name the model that it was saved from."
        )
    return _taken(config, found, state, prefix, source)


def any_resnet(state: Mapping[str, Tensor], source: Source) -> Pretrained:
    return from_state_dict(state, source, Config())


def without_heads(state: Mapping[str, Tensor], backbone: nn.Module) -> dict[str, Tensor]:
    """Return `state` without heads, and without the buffers that `backbone` computes for itself."""
    wanted, computed = backbone.state_dict(), dict(backbone.named_buffers(remove_duplicate=False))
    return {
        name: tensor
        for name, tensor in state.items()
        if name in wanted or not (name in computed or _is_no_backbones(name, tensor))
    }


def _is_no_backbones(name: str, tensor: Tensor) -> bool:
    is_score_or_step = tensor.ndim == 0 and "." not in name
    return is_score_or_step or _HEAD.fullmatch(name) is not None


def mismatch(found: Shapes, wanted: Shapes) -> str | None:
    if missing := [name for name in wanted if name not in found]:
        instead = next((f", and has {name}" for name in found if name not in wanted), "")
        return f"it lacks {len(missing)} tensors, such as {missing[0]}{instead}"
    if extra := [name for name in found if name not in wanted]:
        return f"that model has no place for {len(extra)} of its tensors, such as {extra[0]}"
    if other := [name for name in wanted if found[name] != wanted[name]]:
        return f"its {other[0]} is {list(found[other[0]])}, not {list(wanted[other[0]])}"
    return None


def _resnet(state: Mapping[str, Tensor], source: Source, known: Config) -> Pretrained:
    """Recognise one of our ResNets in `state` by its tensors' names and shapes, and return it."""
    resnets = list(_resnet_shapes())
    # Every ResNet has all the tensor names of the smallest one.
    prefix, found = find_network(state, resnets[0][2], source)
    found = {name: t for name, t in found.items() if not _is_no_backbones(name, t)}
    shapes, channels = shapes_of(found), 3
    if len(first := shapes.get("conv1.weight", torch.Size())) == 4:
        shapes["conv1.weight"], channels = torch.Size([first[0], 3, *first[2:]]), first[1]
    arch, stem, wanted = min(resnets, key=lambda each: len(each[2].items() ^ shapes.items()))
    if problem := mismatch(shapes, wanted):
        is_near = len(shapes.keys() & wanted.keys()) > len(wanted) / 2
        why = f"It is nearest to {arch}, but {problem}"
        why = why if is_near else f"Its tensors have names such as {next(iter(state))}"
        raise UsageError(
            f"{source} holds none of our ResNets. {why}. Name the model that it was saved from, "
            "such as timm/convnext_tiny, with --arch, or in pretraining with --model.arch."
        )
    config = known.override({"model.arch": arch, "model.stem": stem, "data.channels": channels})
    return _taken(config, found, state, prefix, source)


def _resnet_shapes() -> Iterator[tuple[str, str, Shapes]]:
    for arch, architecture in ARCHITECTURES.items():
        shapes = _shapes(arch, architecture.depths, architecture.width)
        small_stem = torch.Size([shapes["conv1.weight"][0], 3, 3, 3])
        yield arch, "imagenet", shapes
        yield arch, "cifar", shapes | {"conv1.weight": small_stem}


@cache
def _shapes(arch: str, *_: object) -> Shapes:
    """Return the shape of each tensor of the ResNet `arch`. Other arguments only key the cache."""
    with torch.device("meta"):
        return shapes_of(ResNet(arch).state_dict())


def _at_stored_size(state: Mapping[str, Tensor], config: Config) -> Config:
    """Return the config with the resolution that a ViT's position embedding in `state` implies."""
    for name, patches in state.items():
        positions = state.get(name.removesuffix(PATCHES) + "pos_embed")
        is_vit = name.endswith(PATCHES) and patches.ndim == 4
        if is_vit and positions is not None and positions.ndim == 3:
            side, patch = math.isqrt(positions.shape[1]), patches.shape[-1]
            if config.data.image_size // patch != side:
                return config.override({"data.image_size": side * patch})
    return config


def _with_stored_channels(state: Mapping[str, Tensor], config: Config) -> Config:
    """Return the config with `data.channels` read from the first convolution in `state`."""
    rgb = config.override({"data.channels": 3, "augment.mean": (0.5,), "augment.std": (0.5,)})
    wanted = build_unfilled(partial(make_backbone, rgb), rgb).state_dict()
    first = next((name for name, t in wanted.items() if t.ndim == 4 and t.shape[1] == 3), "")
    found = (t for name, t in state.items() if t.ndim == 4 and f".{name}".endswith(f".{first}"))
    stored = next(found, None)
    return config if stored is None else config.override({"data.channels": stored.shape[1]})


def _taken(
    config: Config,
    found: Mapping[str, Tensor],
    state: Mapping[str, Tensor],
    prefix: str,
    source: Source,
) -> Pretrained:
    tensors = {f"query.backbone.{n}": tensor for n, tensor in found.items() if not is_counter(n)}
    account = f"Took a {config.model.arch}'s {len(tensors)} tensors from {source.file}"
    account += f" under `{prefix}`" if prefix else ""
    if left := len(shapes_of(state)) - len(tensors):
        others = (
            name
            for name in shapes_of(state)
            if name.removeprefix(prefix) not in found
            and (not name.startswith(prefix) or _HEAD.fullmatch(name.removeprefix(prefix)))
        )
        account += f", and left out {left}, such as {max(others, default='a buffer')}"
    return Pretrained(config, tensors, account=f"{account}.")
