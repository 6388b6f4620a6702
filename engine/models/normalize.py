"""From the loader's pixels to the network's input."""

import torch
from torch import Tensor


class Normalize:
    """uint8 `[N, H, W, 3]` to channels-last `[N, 3, H, W]`: (pixels / 255 - mean) / std."""

    def __init__(
        self,
        mean: tuple[float, ...],
        std: tuple[float, ...],
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        wide = torch.promote_types(dtype, torch.float32)
        means, stds = torch.tensor([mean, std], dtype=wide, device=device)
        self._scale = 1 / (255 * stds)
        self._shift = -means / stds
        self._dtype = dtype

    def __call__(self, pixels: Tensor) -> Tensor:
        images = pixels.new_empty(pixels.shape, dtype=self._dtype)
        torch.addcmul(self._shift, pixels, self._scale, out=images)  # One pass, with the cast.
        return images.permute(0, 3, 1, 2)
