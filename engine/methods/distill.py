"""Distillation: the student learns to predict the features of a frozen, stronger teacher.

t = normalise(teacher(image) - centre)       the centre is the teacher's mean over the dataset
s = normalise(linear(student(view)))
loss = 1 - s.t

Much of a teacher's output is the same for all images of one dataset. Without the centre, the
student would earn most of its reward by predicting that constant part.
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from mocofast.base.errors import UsageError
from mocofast.engine.methods.method import Crops, Method

if TYPE_CHECKING:
    from mocofast.engine.training.method_step import Step, Update

# The centre is the mean of at most this many images, since fp32 could not add one more to it.
_MOST_AVERAGED = 2**20


class Distill(Method):
    views: Mapping[str, Crops] = {"whole": Crops(1)}
    teacher: Literal["cached", "live"] = "cached"

    def check(self) -> None:
        if self.config.model.head == "none":
            raise UsageError("Distillation needs a head. Use --model.head linear or mlp.")

    def setup(self, images: int) -> None:
        self.centre, self.averaged = torch.zeros(self.config.moco.dim), torch.zeros(())

    def losses(self, step: "Step") -> dict[str, Tensor]:
        return {"cosine": cosine_loss(step.queries(), step.targets(), self.centre)}

    def update(self, step: "Update") -> None:
        self._move_centre(step, self.centre, step.all_targets())
        count = self.averaged + _has_target(step.all_targets()).sum()
        step.write(self.averaged, count.clamp_max(_MOST_AVERAGED))

    def _move_centre(self, step: "Update", centre: Tensor, targets: Tensor) -> None:
        """Keep `centre` at the mean of all targets so far."""
        count = _has_target(targets).sum()
        excess = targets.flatten(0, -2).sum(0) - count * centre
        step.write(centre, centre + excess / (self.averaged + count).clamp_min(1))

    @property
    def chance_loss(self) -> float:
        return 1.0


class LiveDistill(Distill):
    """The same loss, with a teacher that sees the student's own view in every step."""

    teacher = "live"


class DenseDistill(LiveDistill):
    """The student also predicts the teacher's features for each patch of the view."""

    dense = True

    def setup(self, images: int) -> None:
        super().setup(images)
        self.patch_centre = torch.zeros(self.config.moco.patch_dim or 0)

    def losses(self, step: "Step") -> dict[str, Tensor]:
        of_patches = cosine_loss(step.patch_queries(), step.patch_targets(), self.patch_centre)
        return super().losses(step) | {"patches": of_patches}

    def update(self, step: "Update") -> None:
        super().update(step)
        self._move_centre(step, self.patch_centre, step.all_mean_patch_targets())

    @property
    def chance_loss(self) -> float:
        return 2.0


def cosine_loss(queries: Tensor, targets: Tensor, centre: Tensor) -> Tensor:
    """`queries` have unit length. An image with no target adds nothing to the gradient."""
    directions = F.normalize(targets - centre, dim=-1)
    return 1 - ((queries * directions).sum(-1) * _has_target(targets)).mean()


def _has_target(targets: Tensor) -> Tensor:
    """The target of an unusable image is all zeros."""
    return (targets != 0).any(-1)
