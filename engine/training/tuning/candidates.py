"""What the tuner may change, the largest expected gains first."""

from dataclasses import replace
from typing import Any, NamedTuple

from mocofast.engine.config import Config
from mocofast.engine.runtime.choices import Choices, foldable_stages
from mocofast.engine.runtime.plan import Runtime
from mocofast.kernels.batch_norm.tiles import DEFAULT_TILES, TILE_SHAPES


class Candidate(NamedTuple):
    """Another value for one field of `Choices`."""

    name: str
    value: Any

    def applied_to(self, choices: Choices) -> Choices:
        return replace(choices, **{self.name: self.value})

    def can_matter(self, choices: Choices) -> bool:
        """Tiles matter only while their kernels run."""
        return self.name != "batch_norm_tiles" or choices.batch_norm == "ours"


def candidates(config: Config, runtime: Runtime, wide: bool) -> list[Candidate]:
    """None of them overrules what the config asks for by name."""
    found, free_kernels = [], config.train.kernels == "auto"
    # On a GPU, the fold's torch form would multiply in fp32.
    can_fold = "fold" in runtime.kernels or runtime.device.type == "cpu"
    ranks = runtime.ranks.size
    if config.train.fold == "auto" and can_fold:
        names = [f"fold_stage_{stage}" for stage in foldable_stages(config, ranks)]
        found += [Candidate(name, not getattr(runtime.choices, name)) for name in names]
    # A trial runs on one rank, so it cannot judge a change to layers that cross the ranks.
    is_local = not config.groups_span(ranks)
    if runtime.cuda_graph and config.moco.has_key_encoder and is_local:
        found.append(Candidate("key_stream", True))

    operations = ["batch_norm"] if config.model.is_fused and is_local else []
    if config.moco.has_stored_negatives:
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
    if free_kernels and not config.model.is_fused:
        is_compiled = runtime.choices.backbone == "compiled"
        found.append(Candidate("backbone", "torch" if is_compiled else "compiled"))
    return found
