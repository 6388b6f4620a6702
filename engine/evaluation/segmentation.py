"""The probe of `eval segment`: a per-pixel linear classifier on frozen feature maps.

The backbone's maps are resized to an eighth of its input's resolution, concatenated and
standardised. The classifier's scores are then resized to the mask's full resolution, and scored
there.
"""

import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mocofast.base.console import track
from mocofast.base.errors import UsageError
from mocofast.data.decode import Pixels
from mocofast.data.labels.masks import IGNORED
from mocofast.engine.evaluation.masked_images import MaskedImages
from mocofast.engine.models.backbones import has_fixed_size
from mocofast.engine.models.feature_maps import features_and_maps, map_widths, on_one_grid
from mocofast.engine.models.frozen import frozen_copy
from mocofast.engine.models.normalize import Normalize
from mocofast.engine.models.timm_name import TimmName
from mocofast.engine.runtime.plan import Runtime
from mocofast.engine.weights.pretrained import Pretrained

_STRIDE, _COARSEST_STRIDE = 8, 32
_LARGEST_DEFAULT_SIZE = 512  # By default, an image's shorter side is reduced to at most this.
# The training images share this memory for features equally. An image whose features exceed its
# share gives a random sample of them.
_BYTES_OF_FEATURES = 2e9
_STEPS, _CELLS_A_STEP, _LEARNING_RATE = 1000, 4096, 0.01
_SCORES_AT_ONCE = 2**26


class SegmentationScore(NamedTuple):
    """A segmentation probe's mean IoU and pixel accuracy on a validation set, in percent.

    `per_class` maps the number of each class in the validation masks to its IoU.
    """

    miou: float
    pixel_accuracy: float
    per_class: dict[str, float]
    images: int
    train_images: int

    def as_dict(self) -> dict[str, Any]:
        return self._asdict()

    def describe(self) -> list[str]:
        classes = ", ".join(f"{number}: {iou:.1f}" for number, iou in self.per_class.items())
        return [
            f"mIoU {self.miou:.2f}% on {self.images:,} images; pixel accuracy "
            f"{self.pixel_accuracy:.2f}% (from {self.train_images:,} images)",
            f"IoU of each class: {classes}",
        ]


class PixelFeatures:
    """A callable that gives a frozen backbone's features for each 8 x 8 cell of a resized image."""

    def __init__(self, weights: Pretrained, runtime: Runtime, shorter_side: int | None) -> None:
        config, backbone = weights.config, weights.backbone()
        model, size = config.model, config.data.image_size
        self.width = sum(map_widths(backbone, model.arch, config.data.channels, size))
        is_fixed = model.is_timms and has_fixed_size(TimmName.of(model.arch).name)
        self._fixed_size, self._shorter_side = size if is_fixed else None, shorter_side
        self._multiple, self._runtime = _patch_size(backbone) or _COARSEST_STRIDE, runtime
        self._backbone = frozen_copy(backbone, runtime.device, torch.float32, runtime.dtype)
        self._normalize = Normalize(*config.normalisation, runtime.dtype, runtime.device)

    @torch.no_grad()
    def __call__(self, picture: Pixels) -> Tensor:
        """Return the picture's features as `[rows, columns, feature width]`, on the device."""
        size = self._input_size(*picture.shape[:2])
        pixels = torch.tensor(picture)[None].permute(0, 3, 1, 2)
        pixels = F.interpolate(pixels, size, mode="bilinear", antialias=True)
        pixels = pixels.permute(0, 2, 3, 1).contiguous().to(self._runtime.device)
        with self._runtime.autocast():
            _, maps = features_and_maps(self._backbone, self._normalize(pixels))
        if not all(each.isfinite().all() for each in maps):
            raise UsageError("The backbone's features are not finite. Use --precision fp32.")
        grid = [math.ceil(side / _STRIDE) for side in size]
        return on_one_grid([each.float() for each in maps], grid)[0]

    def _input_size(self, height: int, width: int) -> tuple[int, int]:
        """Return the height and width to which an image is resized before the backbone sees it.

        Both are multiples of the backbone's patch size or coarsest stride, or else the feature maps
        would not line up with the mask. A backbone with a fixed input size gets that size.
        """
        if self._fixed_size:
            return self._fixed_size, self._fixed_size
        shorter = min(height, width)
        scale = (self._shorter_side or min(shorter, _LARGEST_DEFAULT_SIZE)) / shorter
        rows, columns = (max(1, round(side * scale / self._multiple)) for side in (height, width))
        return rows * self._multiple, columns * self._multiple


def _patch_size(backbone: nn.Module) -> int | None:
    """Return a ViT's patch size in pixels, or None if the backbone does not start with patches.

    The patch size is the stride of the first convolution, if that stride is at least 8.
    """
    first = next((each for each in backbone.modules() if isinstance(each, nn.Conv2d)), None)
    return first.stride[0] if first and first.stride[0] >= _STRIDE else None


class SegmentationProbe:
    """A linear classifier that predicts each pixel's class from a frozen backbone's features.

    The constructor trains it on `train`.
    """

    def __init__(self, features: PixelFeatures, train: MaskedImages, seed: int) -> None:
        self._features, self._train_images = features, len(train)
        self._numbers = torch.tensor(sorted(train.classes))
        generator = torch.Generator().manual_seed(seed)
        cells, labels = self._sampled_cells(train, generator)
        deviation, self._mean = torch.std_mean(cells, dim=0, correction=0)
        self._scale = 1 / deviation.clamp_min(1e-3 * float(deviation.mean()) + 1e-12)
        self._weight, self._bias = self._fitted(
            cells.sub_(self._mean).mul_(self._scale), labels, generator
        )

    def _sampled_cells(
        self, train: MaskedImages, generator: torch.Generator
    ) -> tuple[Tensor, Tensor]:
        """Return the features and the labels of a random sample of the training images' cells.

        A cell is one position of the feature grid. Its label is the mask's class at its centre, as
        an index into `_numbers`.
        """
        most = max(1, int(_BYTES_OF_FEATURES / 4 / self._features.width / len(train)))
        cells, labels = [], []
        for sample in track(train.samples, "training features", len(train)):
            features = self._features(train.picture(sample))
            mask = torch.from_numpy(train.mask(sample).classes)[None, None].float()
            centres = F.interpolate(mask, features.shape[:2], mode="nearest-exact").flatten().long()
            labelled = (centres != IGNORED).nonzero()[:, 0]
            chosen = labelled[torch.randperm(len(labelled), generator=generator)[:most]]
            cells.append(features.flatten(0, 1)[chosen.to(features.device)])
            labels.append(torch.searchsorted(self._numbers, centres[chosen]))
        if not sum(map(len, labels)):
            raise UsageError(
                f"The masks of {train.images.location} have too few labelled pixels: none lies at "
                f"the centre of a cell of {_STRIDE} x {_STRIDE}. Use a larger --image_size."
            )
        return torch.cat(cells), torch.cat(labels).to(cells[0].device)

    def _fitted(
        self, cells: Tensor, labels: Tensor, generator: torch.Generator
    ) -> tuple[Tensor, Tensor]:
        weight = cells.new_zeros(len(self._numbers), cells.shape[1], requires_grad=True)
        bias = cells.new_zeros(len(self._numbers), requires_grad=True)
        optimizer = torch.optim.Adam([weight, bias], _LEARNING_RATE)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, _STEPS)
        for _ in track(range(_STEPS), "training the probe", _STEPS):
            count = min(_CELLS_A_STEP, len(cells))
            rows = torch.randint(len(cells), (count,), generator=generator).to(cells.device)
            with torch.enable_grad():
                loss = F.cross_entropy(F.linear(cells[rows], weight, bias), labels[rows])
                optimizer.zero_grad()
                loss.backward()
            optimizer.step()
            schedule.step()
        return weight.detach(), bias.detach()

    def predict(self, picture: Pixels) -> Tensor:
        """Return the class number of each pixel, `[H, W]`, on the host."""
        cells = (self._features(picture) - self._mean) * self._scale
        scores, size = F.linear(cells, self._weight, self._bias).permute(2, 0, 1), picture.shape[:2]
        best, winners = scores.new_full(size, -math.inf), scores.new_zeros(size, dtype=torch.int64)
        # The scores are resized a few classes at a time, since for a large image they may not all
        # fit in memory.
        at_once = max(1, _SCORES_AT_ONCE // best.numel())
        for first in range(0, len(scores), at_once):
            resized = F.interpolate(scores[None, first : first + at_once], size, mode="bilinear")
            values, places = resized[0].max(0)
            best, winners = best.maximum(values), winners.where(best >= values, places + first)
        return self._numbers[winners.cpu()]

    def score(self, val: MaskedImages) -> SegmentationScore:
        count = max(*val.classes, int(self._numbers[-1])) + 1
        true, predicted, both = torch.zeros(3, count, dtype=torch.int64)
        for sample in track(val.samples, "validation", len(val)):
            mask = torch.from_numpy(val.mask(sample).classes)
            guesses, labels = (
                self.predict(val.picture(sample))[mask != IGNORED],
                mask[mask != IGNORED],
            )
            true += labels.bincount(minlength=count)
            predicted += guesses.bincount(minlength=count)
            both += labels[labels == guesses].bincount(minlength=count)
        unions = true + predicted - both
        ious = {str(n): 100 * int(both[n]) / int(unions[n]) for n in sorted(val.classes)}
        accuracy, miou = 100 * int(both.sum()) / int(true.sum()), sum(ious.values()) / len(ious)
        return SegmentationScore(miou, accuracy, ious, len(val), self._train_images)
