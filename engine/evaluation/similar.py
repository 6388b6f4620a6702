"""Drawing images beside their nearest neighbours, to show what an encoder has learned."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
import torch.nn.functional as F
from PIL import Image, ImageDraw, ImageOps
from torch import Tensor

from mocofast.data.backends.backend import Backend
from mocofast.data.tools.preview import caption, caption_font, drawable
from mocofast.engine.evaluation.related import Relations

_CELL, _GAP, _CAPTION, _HEADING, _HEADING_FONT = 128, 6, 30, 36, 18
_COLUMN, _ROW = _CELL + _GAP, _CELL + _CAPTION + _GAP
_PANEL_COLOURS = "#dfeaf7", "#ececec"  # The panels' backgrounds, from right to left.


class Neighbours(NamedTuple):
    """The sample numbers and cosine similarities of some images' nearest neighbours.

    Each row starts with the image itself, followed by its neighbours, nearest first.
    """

    samples: Tensor
    similarities: Tensor


def find_neighbours(
    features: Tensor, ids: Tensor, relations: Relations | None, rows: int, count: int, seed: int
) -> Neighbours:
    """Choose `rows` random images, and return the `count` nearest neighbours of each by cosine.

    With `relations`, images that are related to the chosen one are not its neighbours.
    """
    unit = F.normalize(features, dim=1)
    queries = torch.randperm(len(unit), generator=torch.Generator().manual_seed(seed))[:rows]
    similarities = unit[queries] @ unit.T
    if relations:
        similarities.masked_fill_(relations.at(queries).pairs_with(relations), -torch.inf)
    # Each image must come first in its own row, even if it has a duplicate.
    similarities[torch.arange(len(queries)), queries] = torch.inf
    candidates = int((~similarities.isneginf()).sum(1).min())
    nearest, places = similarities.topk(min(count + 1, candidates))
    return Neighbours(ids[places], nearest.clamp(max=1))


def draw_sheet(panels: Mapping[str, Neighbours], backend: Backend[object]) -> Image.Image:
    """Return a picture with a column of images, and beside it a panel of neighbours per encoder.

    The keys of `panels` are the panels' titles.
    """
    samples = next(iter(panels.values())).samples
    rows, columns = samples.shape
    first, width = _COLUMN + 3 * _GAP, (columns - 1) * _COLUMN + _GAP
    size = first + len(panels) * (width + 2 * _GAP), _HEADING + rows * _ROW
    sheet = Image.new("RGB", size, "white")
    draw, font = ImageDraw.Draw(sheet), caption_font().font_variant(size=_HEADING_FONT)

    def tile(sample: int, left: int, row: int, note: str = "") -> None:
        top, picture = _HEADING + row * _ROW, drawable(backend.picture(sample))
        sheet.paste(ImageOps.pad(picture, (_CELL, _CELL), color="lightgrey"), (left, top))
        text = f"{caption('', backend.source, sample, _CELL)}\n{note}"
        draw.text((left, top + _CELL + 2), text, "black", caption_font(), spacing=1)

    draw.text((_GAP, _GAP), "Image", "black", font)
    for row in range(rows):
        tile(int(samples[row, 0]), _GAP, row)
    for number, (title, found) in enumerate(panels.items()):
        left = first + number * (width + 2 * _GAP)
        draw.rectangle((left, 0, left + width, size[1]), _PANEL_COLOURS[len(panels) - 1 - number])
        title = "".join(c if c.isprintable() else "?" for c in title)
        while font.getlength(title) > width - _GAP and len(title) > 1:
            title = title[:-2] + "…"
        draw.text((left + _GAP, _GAP), title, "black", font)
        for row in range(rows):
            for column in range(1, columns):
                sample, similarity = (
                    int(found.samples[row, column]),
                    found.similarities[row, column],
                )
                tile(sample, left + _GAP + (column - 1) * _COLUMN, row, f"{similarity:.3f}")
    return sheet
