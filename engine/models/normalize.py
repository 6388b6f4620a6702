"""Converting the loader's uint8 pixels into the normalised images that the network takes."""

import torch
from torch import Tensor

from mocofast.engine.models.stem import StemLayout, new_input


class Normalize:
    """Converts uint8 `[N, H, W, C]` to channels-last `[N, C, H, W]`: (pixels / 255 - mean) / std.

    A `layout` other than "plain" gives the same values in another arrangement, which only
    `convolve_stem` accepts.
    """

    def __init__(
        self,
        mean: tuple[float, ...],
        std: tuple[float, ...],
        dtype: torch.dtype,
        device: torch.device,
        layout: StemLayout = "plain",
    ) -> None:
        wide = torch.promote_types(dtype, torch.float32)
        means, stds = (torch.tensor(each, dtype=wide, device=device) for each in (mean, std))
        self._scale = 1 / (255 * stds)
        self._shift = -means / stds
        self._dtype, self._layout = dtype, layout

    def __call__(self, pixels: Tensor) -> Tensor:
        images, places = new_input(pixels, self._layout, self._dtype)
        # One operation scales, shifts and casts the pixels.
        torch.addcmul(self._shift, pixels.view(places.shape), self._scale, out=places)
        return images.permute(0, 3, 1, 2)
