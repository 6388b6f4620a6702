"""Finding a network among a file's tensors by its prefix, and choosing one with `FILE:KEY`."""

import re
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from mocofast.base.errors import UsageError
from mocofast.engine.weights.pretrained import with_prefix_removed

_TOP = "."  # The key of a network that has no prefix.
_FIRST_NUMBERED_BLOCK = re.compile(r"(?P<prefix>(.*\.)?)(?P<number>[34])\.0\.conv1\.weight")


@dataclass(frozen=True)
class Source:
    """A file of weights, and the optional KEY of `FILE:KEY` that selects one network in it."""

    file: Path
    key: str = ""

    def __str__(self) -> str:
        return f"{self.file}:{self.key}" if self.key else str(self.file)

    def select(self, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Return the tensors that `key` selects, with their names unchanged, or all if it is empty.

        The key matches the start of a name. If no name starts with it, it matches whole
        dot-separated parts inside a name.
        """
        if not (key := self.key.strip(".")):
            return dict(state)
        selected = {name: t for name, t in state.items() if name.startswith(f"{key}.")}
        selected = selected or {name: t for name, t in state.items() if f".{key}." in name}
        if not selected:
            starts = list(dict.fromkeys(name.partition(".")[0] for name in state))
            raise UsageError(
                f"{self.file} has no tensors under `{key}`, only under: {', '.join(starts[:8])}."
            )
        return selected


def find_network(
    state: Mapping[str, Tensor], names: Collection[str], source: Source
) -> tuple[str, dict[str, Tensor]]:
    """Find the network in `state` that has most of the tensor `names`, under whatever prefix.

    Return the prefix, and all tensors under it with the prefix removed. Raise `UsageError` if
    several different networks match and the key of `source` names none of them.
    """
    counts = Counter(
        name[:start]
        for name in state
        for start in (0, *(dot.end() for dot in re.finditer(r"\.", name)))
        if name[start:] in names
    )
    prefixes = [prefix for prefix, count in counts.items() if count > len(names) / 2]
    prefixes = prefixes or [max(counts, key=counts.__getitem__, default="")]
    networks = {}
    for prefix in prefixes:
        inner = tuple(other for other in prefixes if other != prefix and other.startswith(prefix))
        own = {name: tensor for name, tensor in state.items() if not name.startswith(inner)}
        networks[prefix] = with_prefix_removed(own, prefix)
    for prefix, network in networks.items():
        if source.key and prefix.strip(".") == source.key.strip("."):
            return prefix, network
    first, *others = networks.values()
    if not all(_are_equal(first, other) for other in others):
        choices = [f"  {source.file}:{_shortest_key(prefix, prefixes)}" for prefix in prefixes]
        raise UsageError(f"{source} holds several networks. Name one:", *choices)
    return prefixes[0], first


def _are_equal(first: Mapping[str, Tensor], second: Mapping[str, Tensor]) -> bool:
    return first.keys() == second.keys() and all(torch.equal(first[n], second[n]) for n in first)


def _shortest_key(prefix: str, prefixes: list[str]) -> str:
    starts = (prefix[: dot.end()] for dot in re.finditer(r"\.", prefix))
    own = (start for start in starts if sum(other.startswith(start) for other in prefixes) == 1)
    return next(own, prefix).rstrip(".") or _TOP


def with_named_layers(state: Mapping[str, Tensor], source: Source) -> Mapping[str, Tensor]:
    """Return `state` with the numbered layers of a ResNet renamed to `conv1`, `layer1` and so on.

    The layers have numbers if the model was saved as `nn.Sequential(*resnet.children())`.
    """
    for match in filter(None, map(_FIRST_NUMBERED_BLOCK.fullmatch, list(state))):
        prefix, first = match["prefix"], int(match["number"])
        stem = state.get(f"{prefix}0.weight")
        if stem is None or f"{prefix}1.running_var" not in state:
            continue
        if first == 3 and stem.shape[-1] != 3:
            raise UsageError(f"{source} has a ResNet with no max-pool after its 7 x 7 stem.")
        layers = {0: "conv1", 1: "bn1", **{first + n: f"layer{n + 1}" for n in range(4)}}
        # A classifier would come after the pooling, and after any `Flatten`.
        for number in (first + 5, first + 6):
            if state.get(f"{prefix}{number}.weight", stem).ndim == 2:
                layers[number] = f"fc.{number}"
        for number, layer in layers.items():
            old, new = f"{prefix}{number}.", f"{prefix}{layer}."
            state = {
                new + name.removeprefix(old) if name.startswith(old) else name: tensor
                for name, tensor in state.items()
            }
    return state
