"""What a pretraining method declares. The engine derives the rest from that declaration."""

from collections.abc import Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from typing import TYPE_CHECKING, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mocofast.base.errors import UsageError

if TYPE_CHECKING:
    from mocofast.engine.config import Config
    from mocofast.engine.training.method_step import Step, Update

AuthorsLayout = Literal["v2", "v3"] | None
Heads = nn.Module | tuple[nn.Module, nn.Module | None]


@dataclass(frozen=True)
class Crops:
    """`count` augmented views of each image, which share a size."""

    count: int = 2
    size: float = 1.0  # As a share of `data.image_size`. It grows along with that.
    area: tuple[float, float] | None = None  # Of the image. By default, `augment.min_area` to 1.


class Queue:
    """The keys of the latest steps, `[size, dim]`. It starts with random unit vectors."""

    def __init__(self, size: int, dim: int) -> None:
        self.keys = random_unit_vectors(size, dim)
        self.oldest = torch.zeros((), dtype=torch.int64)
        self.groups: Tensor | None = None  # Each key's value of `data.group_column`, as a number.


def random_unit_vectors(count: int, dim: int) -> Tensor:
    vectors = torch.randn(count, dim)
    return F.normalize(vectors, dim=1, out=vectors)


class Method:
    """Subclass it, set the attributes that differ, and write `losses`. See docs/methods.md."""

    # The views of each image. The first entry has the full size, and gives the keys.
    views: Mapping[str, Crops] = {"whole": Crops(2)}
    # Which network encodes the keys, if there are any. The query encoder is the one that trains.
    keys_from: Literal["momentum encoder", "query encoder"] | None = None
    # If true, each view of the first entry is a query and a key. Otherwise the first view is the
    # query and the last one is the key. None leaves that to `moco.symmetric`.
    symmetric: bool | None = True
    # Where InfoNCE's negatives are. A queue's or a bank's number is `moco.queue_size`.
    negatives: Literal["queue", "bank", "batch"] | None = None
    # Where `Step.targets` come from, if the method learns from `model.teacher`. A "cached" teacher
    # has seen each whole image once, before the first step. A "live" one sees every query's view.
    teacher: Literal["cached", "live"] | None = None
    dense: bool = False  # Whether it asks for `Step.patch_queries`. That needs a live teacher.
    needs_whole_batch: bool = False  # Whether its loss rules out micro-batches, as `gather` does.
    unit_length: bool = True  # Whether the heads' outputs are normalised.
    synchronises_bn: bool = False  # Whether BatchNorm spans the whole batch, with no shuffle.
    starts_as_identity: bool = False  # The default of `model.zero_init_residual`.
    patches_a_side: int = 1  # A query's view is cut into so many, which `join_patches` combines.
    authors_layout: AuthorsLayout = None  # For `export --format moco`.

    def __init__(self, config: "Config") -> None:
        self.config = config

    def check(self) -> None:
        """Raise `UsageError` if the config does not suit this method."""

    def heads(self, width: int) -> Heads:
        """Return the projection head on `width` features, or the pair of it and a predictor.

        A momentum encoder follows the backbone and the projection head, and has no predictor.
        """
        model, dim = self.config.model, self.config.moco.dim
        hidden = model.head_width or width
        if model.head == "none":
            return nn.Sequential(nn.BatchNorm1d(width, affine=False))
        if model.head == "linear":
            return nn.Sequential(nn.Linear(width, dim))
        return nn.Sequential(nn.Linear(width, hidden), nn.ReLU(), nn.Linear(hidden, dim))

    def setup(self, images: int) -> None:
        """Make the method's state on the CPU, for a dataset of so many images.

        Each tensor, `Queue` and `nn.Module` that becomes an attribute is moved to the device.
        Checkpoints store the first two under the attribute's name. A module stays frozen.
        """

    def losses(self, step: "Step") -> dict[str, Tensor]:
        """Return scalar losses by name, each a mean over the images. Their sum is minimised."""
        raise UsageError(f"{type(self).__name__} needs a method `losses(self, step)`.")

    def update(self, step: "Update") -> None:
        """Change the state once a step, with `step.write` or `step.enqueue`."""

    def join_patches(self, features: Tensor) -> Tensor:
        """Turn the backbone's `[rows, patches, width]` into the heads' `[rows, any, width]`."""
        return features

    @property
    def chance_loss(self) -> float | None:
        """The loss of an encoder that has learned nothing, if it is known. It shows a collapse."""
        return None

    @classmethod
    def paired_views(cls, moco_symmetric: bool) -> int:
        """For the engine: how many views of the first entry are queries, and as many are keys."""
        is_symmetric = moco_symmetric if cls.symmetric is None else cls.symmetric
        return next(iter(cls.views.values())).count if is_symmetric else 1

    @classmethod
    def problem_of_declaration(cls) -> str | None:
        """For the engine: say what is wrong with the class's attributes, if anything is."""
        entries = list(cls.views.values()) if isinstance(cls.views, Mapping) else []
        if not (entries and all(isinstance(crops, Crops) for crops in entries)):
            return "its `views` must be a dict of names and mocofast.Crops"
        areas = [crops.area for crops in entries if crops.area]
        if any(not 0.001 <= least <= most <= 1 for least, most in areas):
            return "an `area` must be two shares of the image, the smaller one first"
        for name, crops in cls.views.items():
            if crops.count < 1 or not 0 < crops.size <= 1:
                return f"its views {name!r} need a count, and a size that is a share up to 1"
        if entries[0].size != 1:
            return "the first entry of its `views` must have the full size, 1"
        for name in set(dir(cls)) - set(dir(Method)):
            for meant in get_close_matches(name, dir(Method), n=1, cutoff=0.9):
                if getattr(cls, meant) is getattr(Method, meant):
                    return f"it has `{name}`, where the engine looks for `{meant}`. Rename it"
        if cls.keys_from not in (None, "momentum encoder", "query encoder"):
            return 'its `keys_from` must be "momentum encoder", "query encoder" or None'
        if cls.negatives not in (None, "queue", "bank", "batch"):
            return 'its `negatives` must be "queue", "bank", "batch" or None'
        if cls.teacher not in (None, "cached", "live"):
            return 'its `teacher` must be "cached", "live" or None'
        if cls.dense and (cls.teacher != "live" or cls.keys_from or cls.patches_a_side > 1):
            return 'a `dense` method needs `teacher = "live"`, no keys and no `patches_a_side`'
        if cls.keys_from == "query encoder" and not cls.needs_whole_batch:
            return (
                "keys that train reach every loss of the batch, so set `needs_whole_batch = True`"
            )
        return None


class Unavailable(Method):
    """It stands in for a user's method that only a stored config names."""

    def heads(self, width: int) -> Heads:
        raise UsageError(
            f"The heads of {self.config.moco.mechanism} exist only while it trains. Use the "
            "backbone's pooled features."
        )
