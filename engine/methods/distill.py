"""Distillation: the student learns to predict the features of a frozen, stronger teacher.

t = normalise(teacher(image) - centre)       the centre is the teacher's mean over the dataset
s = normalise(linear(student(view)))
distill:        1 - s.t + 0.1 KL(softmax(t.queue / T), softmax(s.queue / T))
distill_dense:  1 - s.t for each patch, plus 0.02 (1 - s.t) for the whole view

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
# A larger weight made segmentation worse. This one is enough to keep any layers after the pool
# in step with the feature maps.
_WHOLE_VIEW_WEIGHT = 0.02
# A centre is the mean of at most this many images, since fp32 could not add one more to it.
_MOST_AVERAGED = 2**20


class _WithTeacher(Method):
    """The part that all kinds of distillation share: one view, and the teacher's running mean."""

    views: Mapping[str, Crops] = {"whole": Crops(1)}

    def check(self) -> None:
        if self.config.model.head == "none":
            raise UsageError("Distillation needs a head. Use --model.head linear or mlp.")

    def setup(self, images: int) -> None:
        self.centre, self.averaged = torch.zeros(self.config.moco.dim), torch.zeros(())

    def _move_centres(self, step: "Update", *pairs: tuple[Tensor, Tensor]) -> None:
        """Take pairs of a centre and its new targets, and keep it at the mean of all so far."""
        count = _has_target(pairs[0][1]).sum()
        total = self.averaged + count
        for centre, targets in pairs:
            excess = targets.flatten(0, -2).sum(0) - count * centre
            step.write(centre, centre + excess / total.clamp_min(1))
        step.write(self.averaged, total.clamp_max(_MOST_AVERAGED))


class Distill(_WithTeacher):
    """The student predicts, from a crop, the teacher's cached features of the whole image."""

    teacher: Literal["cached", "live"] = "cached"

    def setup(self, images: int) -> None:
        super().setup(images)
        size = max(self.config.train.batch_size, min(self.config.moco.queue_size, images // 2))
        self.queue = Queue(size, self.config.moco.dim)

    def losses(self, step: "Step") -> dict[str, Tensor]:
        s, t = step.queries(), _directions(step.targets(), self.centre)
        queue = self.queue.keys.to(s.dtype).T / self.config.moco.temperature
        of_student, of_teacher = (F.log_softmax(each @ queue, dim=-1) for each in (s, t))
        divergence = F.kl_div(of_student, of_teacher, reduction="none", log_target=True).sum(-1)
        return {
            "cosine": _cosine_loss(s, t),
            "kl": _KL_WEIGHT * (divergence * _has_target(t)).mean(),
        }

    def update(self, step: "Update") -> None:
        targets = step.all_targets()
        step.enqueue(self.queue, _directions(targets, self.centre))
        self._move_centres(step, (self.centre, targets))


class LiveDistill(Distill):
    """`Distill` with a teacher that sees the student's own view in every step."""

    teacher = "live"


class DenseDistill(_WithTeacher):
    """The student predicts a live teacher's features for each patch of the view."""

    teacher, dense = "live", True

    def setup(self, images: int) -> None:
        super().setup(images)
        self.patch_centre = torch.zeros(self.config.moco.patch_dim or self.config.moco.dim)

    def losses(self, step: "Step") -> dict[str, Tensor]:
        patches = _directions(step.patch_targets(), self.patch_centre)
        whole = _directions(step.targets(), self.centre)
        return {
            "patches": _cosine_loss(step.patch_queries(), patches),
            "cosine": _WHOLE_VIEW_WEIGHT * _cosine_loss(step.queries(), whole),
        }

    def update(self, step: "Update") -> None:
        of_patches = self.patch_centre, step.all_mean_patch_targets()
        self._move_centres(step, (self.centre, step.all_targets()), of_patches)


def _cosine_loss(s: Tensor, t: Tensor) -> Tensor:
    return 1 - (s * t).sum(-1).mean()


def _directions(targets: Tensor, centre: Tensor) -> Tensor:
    """Return the centred targets at unit length. Zeros stay zeros, and so give no gradient."""
    return F.normalize(targets - centre, dim=-1) * _has_target(targets)[..., None]


def _has_target(targets: Tensor) -> Tensor:
    """Return which rows are real targets. The target of an unusable image is all zeros."""
    return (targets != 0).any(-1)
