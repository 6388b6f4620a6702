"""`data preview`: a sheet of images, each beside the views that the model will see."""

import math
from functools import cache
from pathlib import Path
from typing import NamedTuple

import matplotlib
import numpy as np
from PIL import Image, ImageDraw, ImageFont, ImageOps

from mocofast.data.decode import Pixels
from mocofast.data.loader import Loader
from mocofast.data.sampling.sampler import Plan
from mocofast.data.source import Source
from mocofast.data.unusable import Unusable, load_or_replace

_COLUMNS, _GAP, _MARGIN = 3, 4, 20
_SMALLEST_CELL = 128
_FONT_SIZE, _LONGEST_CLASS = 11, 24


class Preview(NamedTuple):
    sheet: Image.Image
    shown: list[int]  # The sample numbers shown, with a replacement for each unusable image.
    unusable: list[Unusable]


def preview_sheet(loader: Loader, plan: Plan) -> Preview:
    views, backend, shown = loader.load(plan), loader.backend, []
    size, groups = max(group.size for group in plan.groups), views.groups.values()
    cell = size * math.ceil(_SMALLEST_CELL / size)  # Small views are enlarged by a whole factor.
    views_an_image = sum(group.shape[1] for group in groups)
    width, height = cell + views_an_image * (_GAP + cell) + _MARGIN, cell + _MARGIN
    rows = math.ceil(len(views.ids) / _COLUMNS)
    sheet = Image.new("RGB", (_COLUMNS * width + _MARGIN, rows * height + _MARGIN), "white")
    for number, sample in enumerate(views.ids):
        used, pixels = load_or_replace(
            backend.source, sample, lambda s: (s, backend.picture(s)), []
        )
        shown.append(int(used))
        tiles = [ImageOps.pad(drawable(pixels), (cell, cell), color="lightgrey")]
        own = (view for group in groups for view in group[number].cpu().numpy())
        tiles += [drawable(view).resize((cell, cell), Image.Resampling.NEAREST) for view in own]
        row, column = divmod(number, _COLUMNS)
        left, top = _MARGIN + column * width, _MARGIN + row * height
        for place, tile in enumerate(tiles):
            sheet.paste(tile, (left + place * (cell + _GAP), top))
        text = caption(f"{number + 1}  ", backend.source, used, width - _MARGIN)
        ImageDraw.Draw(sheet).text((left, top + cell + 2), text, "black", caption_font())
    return Preview(sheet, shown, views.unusable)


def drawable(pixels: Pixels) -> Image.Image:
    """Convert `[H, W, channels]` pixels with any number of channels to an RGB image for display.

    More than three channels are split into thirds, whose means become red, green and blue. So every
    channel contributes to what is seen.
    """
    if (bands := pixels.shape[2]) <= 3:
        return Image.fromarray(pixels[..., [0, bands // 2, -1]])
    thirds = [third.mean(2) for third in np.array_split(pixels, 3, axis=2)]
    return Image.fromarray(np.dstack(thirds).round().astype(np.uint8))


@cache
def caption_font() -> ImageFont.FreeTypeFont:
    """Return the font for captions: DejaVu Sans, which comes with matplotlib.

    Pillow's own font is not used, because it has only Latin letters.
    """
    folder = Path(matplotlib.get_data_path(), "fonts/ttf")
    return ImageFont.truetype(folder / "DejaVuSans.ttf", _FONT_SIZE)


def caption(start: str, source: Source, sample: int, width: int) -> str:
    """Return a sample's caption: the prefix `start`, the file's path, and its class.

    The beginning of the path is cut off as needed to fit the caption into `width` pixels.
    """
    path, label = source.name(sample), source.labels.name(sample)[:_LONGEST_CLASS]
    label = label and f"  [{label}]"
    text = "".join(c if c.isprintable() else "?" for c in path + label)
    while caption_font().getlength(start + text) > width:
        text = "…" + text[2:]
    return start + text
