"""Faults that any kernel can have, planted in one of its outputs."""

import torch

TILE = 256  # Values that are neighbours in memory. The kernels' tiles are larger.


def in_memory_order(values):
    """A copy, and a flat view of it."""
    copy = values.clone()
    return copy, copy.as_strided((copy.numel(),), (1,))


def lose_the_last_tile(values):
    copy, flat = in_memory_order(values)
    flat[-min(TILE, len(flat) // 2) :] = 0
    return copy


def repeat_one_tile(values):
    """As when a program reads its shared memory before the next tile has arrived."""
    copy, flat = in_memory_order(values)
    middle, size = len(flat) // 2, min(TILE, len(flat) // 2)
    flat[middle : middle + size] = flat[middle - size : middle]
    return copy


def spoil_one_value(values):
    copy, flat = in_memory_order(values)
    flat[len(flat) // 3] = torch.nan if copy.is_floating_point() else flat[len(flat) // 3] ^ 128
    return copy


def faults_of(values):
    found = {
        "zeroed": torch.zeros_like,
        "3% too small": lambda values: (0.97 * values).to(values.dtype),
        "one value spoiled": spoil_one_value,
    }
    of_tiles = {"last tile lost": lose_the_last_tile, "one tile repeated": repeat_one_tile}
    return found | of_tiles if values.numel() > 1 else found
