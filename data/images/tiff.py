"""TIFFs as instruments and scientific libraries write them: any type, and any number of bands."""

import io
import json
import logging
import math
from dataclasses import replace

import numpy as np
from PIL import ExifTags, Image
from PIL.TiffImagePlugin import PREFIXES, TiffImageFile

from mocofast.data.images.arrays import band_axis, bands_last
from mocofast.data.images.bands import Bands, Content, to_levels, type_range
from mocofast.data.images.errors import UnusableImage, require_size
from mocofast.data.images.metadata import TURNS

TIFF_STARTS = tuple(PREFIXES)

_Tag = ExifTags.Base
_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB, _CMYK = 0, 1, 2, 5  # PhotometricInterpretation
_NUMBER_KINDS = {1: "u", 2: "i", 3: "f"}  # SampleFormat
_PREMULTIPLIED_ALPHA, _ALPHA = 1, 2  # ExtraSamples
_MOST_BANDS = 4
_LEAST_OPAQUE = 0.1  # Of the pixels that a true alpha band shows at all.
_FIRST_PAGE = "have several pages, of which only the first is used"
_FOURTH_BAND = "have a fourth band that is not alpha, and is dropped. --data.channels 4 keeps it"

# Both log what they then raise, and with no handler Python would print it.
for _name in ("PIL.TiffImagePlugin", "tifffile"):
    logging.getLogger(_name).addHandler(logging.NullHandler())


def read_tiff(data: bytes, max_pixels: int) -> Content:
    """With Pillow where that reads it right, since it also knows palettes, CMYK and YCbCr."""
    try:
        image = TiffImageFile(io.BytesIO(data))
    except (SyntaxError, ValueError, OSError):  # It does not know this layout.
        return _without_false_alpha(_read_with_tifffile(data, max_pixels))
    require_size(image.width, image.height, max_pixels)
    if not isinstance(image.info.get("xmp", b""), bytes):  # Pillow would fail on it as it loads.
        del image.info["xmp"]
    tiff = _read_with_pillow(image, data) or _read_with_tifffile(data, max_pixels)
    return _without_false_alpha(tiff)


def read_all_bands(data: bytes, max_pixels: int, channels: int) -> Content:
    """Interleaved, in planes, or each on a page of its own. No band is taken for alpha."""
    import tifffile

    with tifffile.TiffFile(io.BytesIO(data)) as file:
        series = file.series[0]
        kept = [place for place, length in enumerate(series.shape) if length > 1]
        shape, axes = [series.shape[n] for n in kept], "".join(series.axes[n] for n in kept)
        axis = band_axis(shape, series.dtype, max_pixels, [channels], axes)
        values = bands_last(series.asarray(maxworkers=1).reshape(shape), axis)
        turn = TURNS.get(file.pages.first.tags.valueof(_Tag.Orientation, 1))
        return Content(Bands(values, type_range(values.dtype)), "", turn)


def _without_false_alpha(tiff: Content) -> Content:
    """tifffile and GDAL call any fourth band alpha, also infrared. True alpha is often opaque."""
    content = tiff.content
    without: Image.Image | Bands
    if isinstance(content, Bands):
        if content.alpha is None or content.colors.shape[2] == 1:
            return tiff
        alpha, without = to_levels(content.alpha, content.full_range), replace(content, alpha=None)
    else:
        if content.mode != "RGBA":
            return tiff
        alpha, without = np.asarray(content.getchannel("A")), content.convert("RGB")
    if np.count_nonzero(alpha == 255) > _LEAST_OPAQUE * np.count_nonzero(alpha):
        return tiff
    return Content(without, _FOURTH_BAND, tiff.turn)


def _read_with_pillow(image: TiffImageFile, data: bytes) -> Content | None:
    tags = image.tag_v2
    _refuse_stack(str(tags.get(_Tag.ImageDescription)), image.is_animated)
    bits = tags.get(_Tag.BitsPerSample, (1,))[0]
    kind = _NUMBER_KINDS[tags.get(_Tag.SampleFormat, (1,))[0]]
    bands = tags.get(_Tag.SamplesPerPixel, 1)
    photometric = tags.get(_Tag.PhotometricInterpretation)
    has_alpha = image.mode in ("RGBA", "LA", "PA")
    interleaved = bands == 1 or tags.get(_Tag.PlanarConfiguration, 1) == 1
    if photometric in (_WHITE_IS_ZERO, _BLACK_IS_ZERO) and bands > 1 + has_alpha:
        return None
    drops_band = photometric == _RGB and bands > 3 + has_alpha
    remark = _remark(drops_band, image.is_animated)

    if kind == "u" and (bits <= 8 or photometric == _CMYK):
        if drops_band and not interleaved:
            return None
        return Content(image, remark)
    if bands == 1 and bits > 8:
        if tags.prefix == b"MM" and image.use_load_libtiff and (kind, bits) != ("u", 16):
            return None  # Pillow would swap the bytes twice.
        dtype = np.dtype(f"{kind}{math.ceil(bits / 8)}")
        full_range = (0, 2**bits - 1) if kind == "u" else type_range(dtype)
        grey = Bands.of(np.asarray(image).astype(dtype), full_range)
        return Content(replace(grey, white_is_zero=photometric == _WHITE_IS_ZERO), remark)
    return None


def _read_with_tifffile(data: bytes, max_pixels: int) -> Content:
    import tifffile  # It takes a moment, and most datasets do without it.

    with tifffile.TiffFile(io.BytesIO(data)) as file:
        page = file.pages.first
        require_size(page.imagewidth, page.imagelength, max_pixels)
        _refuse_stack(page.description, file.pages.is_multipage)
        bands, extra = page.samplesperpixel, page.extrasamples
        has_alpha = bands in (2, 4) and (_ALPHA in extra or _PREMULTIPLIED_ALPHA in extra)
        _refuse_layout(bands, has_alpha, page.dtype, page.photometric)
        values = page.asarray(maxworkers=1)
        if page.axes.startswith("S"):
            values = np.moveaxis(values, 0, -1)
        content = Bands.of(values, type_range(values.dtype), has_alpha)
        if _PREMULTIPLIED_ALPHA in extra:
            content = _divided_by_alpha(content)
        return Content(
            replace(content, white_is_zero=page.photometric == _WHITE_IS_ZERO),
            _remark(bands == 4 and not has_alpha, file.pages.is_multipage),
            TURNS.get(page.tags.valueof(_Tag.Orientation, 1)),
        )


def _divided_by_alpha(bands: Bands) -> Bands:
    if bands.alpha is None:
        return bands
    _, opaque = bands.full_range
    opacity = np.where(bands.alpha > 0, bands.alpha / opaque, 1)
    colors = np.minimum(bands.colors / opacity[..., None], opaque)
    return replace(bands, colors=colors.astype(bands.colors.dtype))


def _remark(drops_band: bool, has_more_pages: bool) -> str:
    if drops_band:
        return _FOURTH_BAND
    return _FIRST_PAGE if has_more_pages else ""


def _refuse_layout(bands: int, has_alpha: bool, dtype: np.dtype | None, photometric: int) -> None:
    if bands > _MOST_BANDS or (bands == 2 and not has_alpha):
        raise UnusableImage(
            f"a TIFF of {bands} bands. To train on all, set --data.channels {bands}"
        )
    if dtype is None or dtype.kind not in "uif":
        raise UnusableImage(f"a TIFF of {dtype or 'unknown'} values, which are no brightness")
    if photometric not in (_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB):
        space = getattr(photometric, "name", photometric)
        raise UnusableImage(f"a TIFF of {dtype} values in the colour space {space}. Save it as RGB")


def _refuse_stack(description: str, has_more_pages: bool) -> None:
    """tifffile spreads an array's first axis over pages, so one page is only a slice of it."""
    if has_more_pages and description.startswith('{"shape":'):
        shape = [length for length in json.loads(description)["shape"] if length > 1]
        is_one_picture = len(shape) == 2 or (len(shape) == 3 and shape[2] in (3, 4))
        if not is_one_picture:
            raise UnusableImage(
                f"a TIFF of {min(shape)} bands or slices, {' x '.join(map(str, shape))} in all. "
                f"To train on them as bands, set --data.channels {min(shape)}"
            )
