"""MoCo v3's ViTs: timm's models with 12 heads, fixed embeddings and MoCo v3's initialisation."""

import math
from typing import Any

import torch
from torch import Tensor, nn

TIMM_FORMS: dict[str, tuple[str, dict[str, Any]]] = {
    "vit_small": ("vit_small_patch16_224", {"num_heads": 12}),
    "vit_base": ("vit_base_patch16_224", {}),
}
_LONGEST_WAVE = 10_000


@torch.no_grad()
def start_as_in_moco_v3(vit: Any) -> None:
    for name, module in vit.named_modules():
        if isinstance(module, nn.Linear):
            for matrix in module.weight.chunk(3 if name.endswith("qkv") else 1):
                nn.init.xavier_uniform_(matrix)
            nn.init.zeros_(module.bias)
    nn.init.normal_(vit.cls_token, std=1e-6)

    # The paper finds that training the patch projection makes a run unstable.
    projection = vit.patch_embed.proj.requires_grad_(False)
    bound = math.sqrt(6 / (projection.weight[0].numel() + vit.embed_dim))
    nn.init.uniform_(projection.weight, -bound, bound)
    nn.init.zeros_(projection.bias)

    vit.pos_embed.requires_grad_(False).zero_()  # The class token's position stays zero.
    vit.pos_embed[0, 1:] = _sines_and_cosines(vit.patch_embed.grid_size[0], vit.embed_dim)


def _sines_and_cosines(side: int, width: int) -> Tensor:
    """Return sine-cosine position embeddings `[side * side, width]` for a square grid of patches.

    The first half of each embedding encodes the patch's row, and the second half its column.
    """
    frequencies = _LONGEST_WAVE ** -(torch.arange(width // 4) / (width // 4))
    angles = torch.arange(side)[:, None] * frequencies
    of_one_axis = torch.cat([angles.sin(), angles.cos()], dim=1)
    return torch.cat([of_one_axis.repeat_interleave(side, 0), of_one_axis.repeat(side, 1)], dim=1)
