"""`Method`, the base class by which a pretraining method declares its views, heads and loss.

The engine derives the rest of the training step from that declaration.
"""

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
    """One entry of `Method.views`: `count` augmented views of each image, at one resolution."""

    count: int = 2
    # The resolution, as a share of `data.image_size`. With `train.growth`, it grows in proportion.
    size: float = 1.0
    # The least and the greatest share of the image's area that a crop covers. By default, they are
    # `augment.min_area` and 1.
    area: tuple[float, float] | None = None


class Queue:
    """A first-in, first-out queue of the latest steps' keys, `[size, dim]`.

    It starts with random unit vectors.
    """

    def __init__(self, size: int, dim: int) -> None:
        self.keys = random_unit_vectors(size, dim)
        self.oldest = torch.zeros((), dtype=torch.int64)
        self.groups: Tensor | None = None  # Each key's value of `data.group_column`, as a number.


def random_unit_vectors(count: int, dim: int) -> Tensor:
    vectors = torch.randn(count, dim)
    return F.normalize(vectors, dim=1, out=vectors)


class Method:
    """The base class of pretraining methods. docs/methods.md shows how to write one.

    Subclass it, set the attributes that differ from the defaults, and implement `losses`.
    """

    # The groups of views of each image, by name. The first entry has the full resolution, and the
    # keys are made from it.
    views: Mapping[str, Crops] = {"whole": Crops(2)}
    # Which network encodes the keys, if there are any. The query encoder is the one that trains.
    keys_from: Literal["momentum encoder", "query encoder"] | None = None
    # If true, each view of the first entry is a query and a key. Otherwise the first view is the
    # query and the last one is the key. None leaves that to `moco.symmetric`.
    symmetric: bool | None = True
    # Where InfoNCE's negatives come from. A queue or a bank supplies `moco.queue_size` of them.
    negatives: Literal["queue", "bank", "batch"] | None = None
    # Where `Step.targets` come from, if the method learns from `model.teacher`. A "cached" teacher
    # has seen each whole image once, before the first step. A "live" one sees every query's view.
    teacher: Literal["cached", "live"] | None = None
    dense: bool = False  # Whether the method uses `Step.patch_queries`, which needs a live teacher.
    # Whether the loss rules out micro-batches, as a call of `Step.gather` does.
    needs_whole_batch: bool = False
    unit_length: bool = True  # Whether the heads' outputs are L2-normalised.
    synchronises_bn: bool = False  # Whether BatchNorm spans the whole batch, with no shuffle.
    starts_as_identity: bool = False  # The default of `model.zero_init_residual`.
    # Each query view is cut into this many patches per side. `join_patches` combines their
    # features.
    patches_a_side: int = 1
    # Which of the MoCo authors' checkpoint layouts `export --format moco` writes, if any.
    authors_layout: AuthorsLayout = None

    def __init__(self, config: "Config") -> None:
        self.config = config

    def check(self) -> None:
        """Raise `UsageError` if the config does not suit this method."""

    def heads(self, width: int) -> Heads:
        """Return the projection head for `width` backbone features, or `(head, predictor)`.

        A momentum encoder is a moving average of the backbone and the projection head. It has no
        predictor.
        """
        model, dim = self.config.model, self.config.moco.dim
        hidden = model.head_width or width
        if model.head == "none":
            return nn.Sequential(nn.BatchNorm1d(width, affine=False))
        if model.head == "linear":
            return nn.Sequential(nn.Linear(width, dim))
        return nn.Sequential(nn.Linear(width, hidden), nn.ReLU(), nn.Linear(hidden, dim))

    def setup(self, images: int) -> None:
        """Create the method's state, such as a queue, on the CPU. `images` is the dataset's size.

        Each tensor, `Queue` and `nn.Module` that is assigned to an attribute is moved to the
        device. Checkpoints store the tensors and queues under their attributes' names. A module
        stays frozen.
        """

    def losses(self, step: "Step") -> dict[str, Tensor]:
        """Return scalar losses by name, each a mean over the images. Their sum is minimised."""
        raise UsageError(f"{type(self).__name__} needs a method `losses(self, step)`.")

    def update(self, step: "Update") -> None:
        """Update the method's state once in each step, by `step.write` or `step.enqueue`."""

    def join_patches(self, features: Tensor) -> Tensor:
        """Combine the backbone's features of each view's patches into the inputs of the heads.

        It takes `[rows, patches, width]` and returns `[rows, any number, width]`. By default, the
        features pass unchanged.
        """
        return features

    @property
    def chance_loss(self) -> float | None:
        """The loss of an encoder that has learned nothing, if known. It helps detect a collapse."""
        return None

    @classmethod
    def paired_views(cls, moco_symmetric: bool) -> int:
        """Return how many views in the first entry of `views` are queries. As many are keys.

        Only the engine calls this. `moco_symmetric` applies if the class's `symmetric` is None.
        """
        is_symmetric = moco_symmetric if cls.symmetric is None else cls.symmetric
        return next(iter(cls.views.values())).count if is_symmetric else 1

    @classmethod
    def problem_of_declaration(cls) -> str | None:
        """Return what is wrong with the class's attributes, or None. The engine calls this."""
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
    """A placeholder for a user's method that a stored config names, but that was not imported.

    With it, the run's backbone can be loaded, but its heads cannot.
    """

    def heads(self, width: int) -> Heads:
        raise UsageError(
            f"The heads of {self.config.moco.mechanism} exist only while it trains. Use the "
            "backbone's pooled features."
        )
