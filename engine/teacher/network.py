"""The frozen teacher on the run's device, which turns the loader's uint8 pixels into features."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from mocofast.engine.config import Config
from mocofast.engine.models.feature_maps import features_and_maps
from mocofast.engine.models.frozen import frozen_copy
from mocofast.engine.models.normalize import Normalize
from mocofast.engine.runtime.plan import Runtime
from mocofast.engine.teacher.loading import teacher_of

# A CPU is fastest if a layer's activations stay in its cache, so it takes few images at a time.
_PIXELS_AT_A_TIME_ON_A_CPU = 2**18


def images_at_a_time_on_a_cpu(size: int) -> int:
    return max(1, _PIXELS_AT_A_TIME_ON_A_CPU // size**2)


class TeacherNetwork:
    def __init__(self, config: Config, runtime: Runtime, gives_patches: bool = False) -> None:
        teacher, device = teacher_of(config), runtime.device
        self._runtime, self._gives_patches = runtime, gives_patches
        self._size, self._channels = teacher.size, teacher.inputs.data.channels
        self._normalize = Normalize(*teacher.normalisation(config), runtime.dtype, device)
        self._network = frozen_copy(teacher.network, device, runtime.weights_dtype, runtime.dtype)
        self._pass: Callable[[Tensor], list[Tensor]] = self._eager_pass

    def compile(self) -> None:
        self._pass = torch.compile(self._eager_pass, dynamic=False)

    @torch.no_grad()
    def __call__(self, pixels: Tensor) -> list[Tensor]:
        """Return the teacher's features for uint8 images `[N, H, W, channels]` of any resolution.

        The list holds the pooled features `[N, C]`. With `gives_patches`, it also holds the last
        feature map, `[N, rows, columns, C]`.
        """
        if self._runtime.device.type == "cuda":
            return self._pass(pixels)
        parts = map(self._pass, pixels.split(images_at_a_time_on_a_cpu(self._size)))
        return [torch.cat(outputs) for outputs in zip(*parts, strict=True)]

    def _eager_pass(self, pixels: Tensor) -> list[Tensor]:
        wide = self._runtime.weights_dtype
        if pixels.shape[1] != self._size:
            values = pixels.permute(0, 3, 1, 2).to(wide)
            values = F.interpolate(values, self._size, mode="bicubic", antialias=True)
            pixels = values.clamp(0, 255).permute(0, 2, 3, 1)
        images = self._normalize(pixels.expand(-1, -1, -1, self._channels).contiguous())
        with self._runtime.autocast():
            if not self._gives_patches:
                return [self._network(images).to(wide)]
            features, maps = features_and_maps(self._network, images)
        return [features.to(wide), maps[-1].permute(0, 2, 3, 1).to(wide)]
