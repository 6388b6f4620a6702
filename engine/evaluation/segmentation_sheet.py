"""Drawing some images beside their true masks and the segmentation probe's predictions."""

import colorsys

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageOps

from mocofast.data.labels.masks import IGNORED
from mocofast.data.tools.preview import caption, caption_font, drawable
from mocofast.engine.evaluation.masked_images import MaskedImages
from mocofast.engine.evaluation.segmentation import SegmentationProbe

_ROWS, _CELL, _GAP, _TEXT = 6, (256, 192), 6, 18
_COLUMNS = "Image", "Mask", "Prediction"
_GOLDEN_RATIO = 0.618034  # Steps of this size around the colour wheel keep classes far apart.


def draw_predictions(probe: SegmentationProbe, images: MaskedImages) -> Image.Image:
    """Return a picture of up to six images, each beside its mask and the probe's prediction.

    The images are evenly spaced through the set. Pixels with no class are black in the mask.
    """
    places = np.unique(np.linspace(0, len(images) - 1, _ROWS).round().astype(int))
    column, row = _CELL[0] + _GAP, _CELL[1] + _TEXT
    sheet = Image.new("RGB", (_GAP + len(_COLUMNS) * column, _TEXT + len(places) * row), "white")
    draw = ImageDraw.Draw(sheet)
    for number, title in enumerate(_COLUMNS):
        draw.text((_GAP + number * column, 2), title, "black", caption_font())
    for number, sample in enumerate(images.samples[place] for place in places):
        picture, top = images.picture(sample), _TEXT + number * row
        masks = images.mask(sample).classes, probe.predict(picture).numpy()
        tiles = [ImageOps.pad(drawable(picture), _CELL, color="white")]
        tiles += [
            ImageOps.pad(_coloured(m), _CELL, Image.Resampling.NEAREST, "white") for m in masks
        ]
        for place, tile in enumerate(tiles):
            sheet.paste(tile, (_GAP + place * column, top))
        name = caption("", images.images, sample, len(_COLUMNS) * _CELL[0])
        draw.text((_GAP, top + _CELL[1] + 1), name, "black", caption_font())
    return sheet


def _coloured(classes: NDArray[np.integer]) -> Image.Image:
    hues = (number * _GOLDEN_RATIO % 1 for number in range(int(classes.max()) + 1))
    palette = [colorsys.hsv_to_rgb(hue, 0.7, 255 - 45 * (n % 3)) for n, hue in enumerate(hues)]
    pixels = np.array(palette, np.uint8)[classes]
    pixels[classes == IGNORED] = 0
    return Image.fromarray(pixels)
