"""Finding a backbone in a plain state dict, under any prefix. All of it must be there."""

from collections.abc import Iterator, Mapping
from functools import partial

import torch
from torch import Tensor

from mocofast.engine.checkpoint.pretrained import (
    Pretrained,
    Shapes,
    build_unfilled,
    is_counter,
    shapes_of,
    with_prefix_removed,
)
from mocofast.engine.config import RESNETS, Config
from mocofast.engine.models.backbones import make_backbone
from mocofast.engine.models.resnet import ResNet
from mocofast.errors import UsageError

_HEADS = {"fc", "head", "head_dist", "heads", "classifier", "last_linear", "classif"}


def from_state_dict(
    state: Mapping[str, Tensor], source: object, known: Config | None
) -> Pretrained:
    """Our ResNets are recognised by their tensors. Any other must be the `known` backbone."""
    config = known or recognise_resnet(state, source)
    wanted = shapes_of(build_unfilled(partial(make_backbone, config), config).state_dict())
    prefix = _only_prefix(state, next(iter(wanted)), source)
    found = with_prefix_removed(state, prefix)
    if problem := _mismatch(shapes_of(found), wanted):
        raise UsageError(
            f"{source} is no {config.model.arch} for {config.data.image_size} px: {problem}."
        )
    others = [n for n in state if not is_counter(n) and n.removeprefix(prefix) not in wanted]
    under = f" under `{prefix}`" if prefix else ""
    left = f", and left out {len(others)}, such as {max(others)}" if others else ""
    account = f"Took a {config.model.arch}'s {len(wanted)} tensors from {source}{under}{left}."
    return Pretrained(config, {f"query.backbone.{n}": found[n] for n in wanted}, account=account)


def recognise_resnet(state: Mapping[str, Tensor], source: object) -> Config:
    first_block, nearest = "layer1.0.conv1.weight", ""
    if any(name.endswith(first_block) for name in state):
        found = shapes_of(with_prefix_removed(state, _only_prefix(state, first_block, source)))
        arch, stem, wanted = min(
            _resnet_shapes(), key=lambda each: len(each[2].items() ^ found.items())
        )
        if not (problem := _mismatch(found, wanted)):
            return Config().override({"model.arch": arch, "model.stem": stem})
        nearest = f" It is nearest to {arch}, but {problem}."
    raise UsageError(
        f"{source} holds none of our ResNets, and does not name its model.{nearest} Name that, "
        "such as timm/convnext_tiny, with --arch, or in pretraining with --model.arch."
    )


def _resnet_shapes() -> Iterator[tuple[str, str, Shapes]]:
    for stem in ("imagenet", "cifar"):
        for arch in RESNETS:
            with torch.device("meta"):
                state = ResNet(arch, stem).state_dict()
            yield arch, stem, shapes_of(state)


def _only_prefix(state: Mapping[str, Tensor], name: str, source: object) -> str:
    """What stands before `name`. One that holds a whole backbone is among the shortest."""
    prefixes = [key.removesuffix(name) for key in state if f".{key}".endswith(f".{name}")]
    outermost = [p for p in prefixes if not any(p != q and p.startswith(q) for q in prefixes)]
    if len(outermost) > 1:
        raise UsageError(
            f"{source} holds several backbones, under {' and '.join(outermost[:4])}. "
            "Save the one that you mean in a file of its own."
        )
    return outermost[0] if outermost else ""


def _mismatch(found: Shapes, wanted: Shapes) -> str | None:
    if missing := [name for name in wanted if name not in found]:
        return f"it lacks {len(missing)} tensors, such as {missing[0]}"
    if other := [name for name in wanted if found[name] != wanted[name]]:
        return f"its {other[0]} is {list(found[other[0]])}, not {list(wanted[other[0]])}"
    # A deeper model has all the tensors of a shallower one.
    modules = {name.partition(".")[0] for name in wanted} - _HEADS
    if extra := [n for n in found if n not in wanted and n.partition(".")[0] in modules]:
        return f"it has {len(extra)} tensors more, such as {extra[0]}"
    return None
