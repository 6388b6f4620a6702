"""The changes to the training step that the tuner tries, with the largest expected gains first."""

from dataclasses import replace
from typing import Any, NamedTuple

from mocofast.engine.config import Config
from mocofast.engine.runtime.choices import STOCK_TORCH, Choices, foldable_stages, side_streams
from mocofast.engine.runtime.passes import backbone_passes
from mocofast.engine.runtime.plan import Runtime
from mocofast.kernels.batch_norm.tiles import DEFAULT_TILES, TILE_SHAPES


class Candidate(NamedTuple):
    """A change for the tuner to try: a new value for one field of `Choices`."""

    name: str
    value: Any

    def applied_to(self, choices: Choices) -> Choices:
        return replace(choices, **{self.name: self.value})

    def can_matter(self, choices: Choices) -> bool:
        """Return whether this change can affect a step that uses these `choices`.

        BatchNorm's tile shapes matter only while our own BatchNorm kernels run.
        """
        return self.name != "batch_norm_tiles" or choices.batch_norm == "ours"


def fallbacks(choices: Choices) -> list[Choices]:
    """Return `choices` and then ever plainer ones, to try in turn if a step gives a wrong result.

    The last is the step with stock torch's operations.
    """
    one_stream = replace(choices, key_stream=False, gradient_stream=False)
    return list(dict.fromkeys([choices, one_stream, Choices(), STOCK_TORCH]))


def candidates(config: Config, runtime: Runtime, wide: bool) -> list[Candidate]:
    """Return the changes for the tuner to try. None overrules a setting that the config makes.

    `wide` adds other tile shapes and `torch.compile`.
    """
    found, free_kernels = [], config.train.kernels == "auto"
    ranks, on_gpu = runtime.ranks.size, runtime.device.type == "cuda"
    if (
        on_gpu
        and config.model.is_fused
        and config.model.stem == "imagenet"
        and config.data.channels == 3
    ):
        is_odd = any(each.size % 2 for each in backbone_passes(config, ranks))
        layouts = ["padded"] if is_odd else ["unshuffled", "padded"]
        found += [Candidate("stem", layout) for layout in layouts]
    switches = side_streams(config, ranks, runtime.cuda_graph)[::-1]
    # On a GPU, the fold's reference implementation would multiply in fp32, so only its Triton
    # kernel is tried. The widest stages come first, since they gain least from folding.
    if config.train.fold == "auto" and ("fold" in runtime.kernels or not on_gpu):
        switches += [f"fold_stage_{stage}" for stage in reversed(foldable_stages(config, ranks))]
    found += [Candidate(name, not getattr(runtime.choices, name)) for name in switches]

    # A trial runs on one rank, so it cannot judge a change to layers that cross the ranks.
    is_local = not config.groups_span(ranks)
    operations = ["batch_norm"] if config.model.is_fused and is_local else []
    if config.moco.stores_negatives:
        operations.append("info_nce")
    if free_kernels:
        found += [Candidate(name, "torch") for name in operations if name in runtime.kernels]
    if free_kernels and config.optim.impl == "auto" and config.optim.name in runtime.kernels:
        found.append(Candidate("optimizer", "torch"))
    if not wide:
        return found

    if "batch_norm" in runtime.kernels:
        others = [name for name in TILE_SHAPES if name != DEFAULT_TILES]
        found += [Candidate("batch_norm_tiles", name) for name in others]
    if free_kernels:
        found += [Candidate(name, "compiled") for name in operations]
    if free_kernels and config.moco.method.teacher == "live":
        found.append(Candidate("teacher", "compiled"))
    if free_kernels and not config.model.is_fused:
        is_compiled = runtime.choices.backbone == "compiled"
        found.append(Candidate("backbone", "torch" if is_compiled else "compiled"))
    return found
