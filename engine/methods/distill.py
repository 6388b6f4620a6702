"""Distillation: the student learns to predict the features of a frozen, stronger teacher.

t = normalise(teacher(image) - centre)       the centre is the teacher's mean over the dataset
s = normalise(linear(student(view)))
loss = 1 - s.t + 0.1 KL(softmax(t.queue / T), softmax(s.queue / T))

Much of a teacher's output is the same for all images of one dataset. Without the centre, the
student would earn most of its reward by predicting that constant part. The queue holds other
images' t, so the KL divergence asks the student to find the same neighbours as the teacher does.
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from mocofast.base.errors import UsageError
from mocofast.engine.methods.method import Crops, Method, Queue

if TYPE_CHECKING:
    from mocofast.engine.training.method_step import Step, Update

_KL_WEIGHT = 0.1
# The centre is the mean of at most this many images, since fp32 could not add one more to it.
_MOST_AVERAGED = 2**20


class Distill(Method):
    views: Mapping[str, Crops] = {"whole": Crops(1)}
    teacher: Literal["cached", "live"] = "cached"

    def check(self) -> None:
        if self.config.model.head == "none":
            raise UsageError("Distillation needs a head. Use --model.head linear or mlp.")

    def setup(self, images: int) -> None:
        moco = self.config.moco
        self.centre, self.averaged = torch.zeros(moco.dim), torch.zeros(())
        size = max(self.config.train.batch_size, min(moco.queue_size, images // 2))
        self.queue = Queue(size, moco.dim)

    def losses(self, step: "Step") -> dict[str, Tensor]:
        s, t = step.queries(), _directions(step.targets(), self.centre)
        queue = self.queue.keys.to(s.dtype).T / self.config.moco.temperature
        of_student, of_teacher = (F.log_softmax(each @ queue, dim=-1) for each in (s, t))
        divergence = F.kl_div(of_student, of_teacher, reduction="none", log_target=True).sum(-1)
        return {
            "cosine": 1 - (s * t).sum(-1).mean(),
            "kl": _KL_WEIGHT * (divergence * _has_target(t)).mean(),
        }

    def update(self, step: "Update") -> None:
        targets = step.all_targets()
        step.enqueue(self.queue, _directions(targets, self.centre))
        self._move_centre(step, self.centre, targets)
        count = self.averaged + _has_target(targets).sum()
        step.write(self.averaged, count.clamp_max(_MOST_AVERAGED))

    def _move_centre(self, step: "Update", centre: Tensor, targets: Tensor) -> None:
        """Keep `centre` at the mean of all targets so far."""
        count = _has_target(targets).sum()
        excess = targets.flatten(0, -2).sum(0) - count * centre
        step.write(centre, centre + excess / (self.averaged + count).clamp_min(1))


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
        s, t = step.patch_queries(), _directions(step.patch_targets(), self.patch_centre)
        return super().losses(step) | {"patches": 1 - (s * t).sum(-1).mean()}

    def update(self, step: "Update") -> None:
        super().update(step)
        self._move_centre(step, self.patch_centre, step.all_mean_patch_targets())


def _directions(targets: Tensor, centre: Tensor) -> Tensor:
    """Return the centred targets at unit length. Zeros stay zeros, and so give no gradient."""
    return F.normalize(targets - centre, dim=-1) * _has_target(targets)[..., None]


def _has_target(targets: Tensor) -> Tensor:
    """The target of an unusable image is all zeros."""
    return (targets != 0).any(-1)
