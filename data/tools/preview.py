"""`data preview`: a sheet of images, each beside the two views that the model will see."""

import math

from PIL import Image, ImageOps

from mocofast.data.loader import Loader
from mocofast.data.sampling.sampler import Plan
from mocofast.data.sources.unusable import Unusable, load_or_replace

_COLUMNS, _GAP, _MARGIN = 3, 4, 20
_SMALLEST_CELL = 128


def preview_sheet(loader: Loader, plan: Plan) -> tuple[Image.Image, list[Unusable]]:
    views, backend = loader.load(plan), loader.backend
    size = loader.settings.image_size
    cell = size * math.ceil(_SMALLEST_CELL / size)  # Small views grow by a whole factor.
    width, height = 3 * cell + 2 * _GAP + _MARGIN, cell + _MARGIN
    rows = math.ceil(len(plan.ids) / _COLUMNS)
    sheet = Image.new("RGB", (_COLUMNS * width + _MARGIN, rows * height + _MARGIN), "white")
    for number, (sample, pair) in enumerate(zip(plan.ids, views.pixels.cpu().numpy(), strict=True)):
        original = Image.fromarray(load_or_replace(backend.index, sample, backend.decode, []))
        tiles = [ImageOps.pad(original, (cell, cell), color="lightgrey")]
        tiles += [Image.fromarray(v).resize((cell, cell), Image.Resampling.NEAREST) for v in pair]
        row, column = divmod(number, _COLUMNS)
        for place, tile in enumerate(tiles):
            sheet.paste(
                tile, (_MARGIN + column * width + place * (cell + _GAP), _MARGIN + row * height)
            )
    return sheet, views.unusable
