"""`similar`: images beside their nearest neighbours, to see what an encoder has learned."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from PIL import Image, ImageDraw, ImageOps
from torch import Tensor

from mocofast.data.backends.backend import Backend
from mocofast.data.tools.preview import caption, caption_font

_CELL, _GAP, _CAPTION = 128, 6, 30


class Neighbours(NamedTuple):
    """Each row is an image and then its neighbours, nearest first."""

    samples: Tensor
    similarities: Tensor


def find_neighbours(features: Tensor, ids: Tensor, rows: int, count: int, seed: int) -> Neighbours:
    unit = F.normalize(features, dim=1)
    queries = torch.randperm(len(unit), generator=torch.Generator().manual_seed(seed))[:rows]
    similarities = unit[queries] @ unit.T
    similarities[torch.arange(len(queries)), queries] = torch.inf  # First, even beside a duplicate.
    nearest, places = similarities.topk(min(count + 1, len(unit)))
    return Neighbours(ids[places], nearest.clamp(max=1))


def draw_sheet(neighbours: Neighbours, backend: Backend[object]) -> Image.Image:
    rows, columns = neighbours.samples.shape
    pitch = _CELL + _GAP
    sheet = Image.new(
        "RGB", (columns * pitch + 4 * _GAP, rows * (pitch + _CAPTION) + _GAP), "white"
    )
    draw = ImageDraw.Draw(sheet)
    for row in range(rows):
        for column, sample in enumerate(neighbours.samples[row].tolist()):
            # A wider gap sets the row's own image apart.
            left, top = (
                column * pitch + (3 * _GAP if column else _GAP),
                _GAP + row * (pitch + _CAPTION),
            )
            picture = Image.fromarray(backend.decode(sample))
            sheet.paste(ImageOps.pad(picture, (_CELL, _CELL), color="lightgrey"), (left, top))
            similarity = f"{neighbours.similarities[row, column]:.3f}" if column else ""
            name = caption("", backend.index, sample, _CELL)
            draw.text(
                (left, top + _CELL + 2), f"{name}\n{similarity}", "black", caption_font(), spacing=1
            )
    return sheet
