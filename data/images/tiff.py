"""Reading TIFF files: tifffile decodes the values, and this module interprets them by the tags."""

import io
import logging
from dataclasses import replace
from typing import Any

import numpy as np
from PIL import ExifTags
from PIL.TiffImagePlugin import PREFIXES, TiffImageFile

from mocofast.data.images.arrays import band_axis, bands_last, require_numbers, wrong_bands
from mocofast.data.images.bands import (
    SHOWN_CHANNELS,
    Bands,
    Content,
    Mask,
    Values,
    to_levels,
    type_range,
)
from mocofast.data.images.errors import (
    NEEDS_A_DATASET,
    UnusableImage,
    require_bytes,
    require_size,
)
from mocofast.data.images.metadata import TURNS

TIFF_STARTS = tuple(PREFIXES)

_Tag = ExifTags.Base
_GDAL_NODATA = 42113
_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB, _PALETTE, _YCBCR = 0, 1, 2, 3, 6  # PhotometricInterpretation
_PREMULTIPLIED_ALPHA, _ALPHA = 1, 2  # ExtraSamples
_JPEG, _INTERLEAVED = 7, 1  # Compression, PlanarConfiguration
# A file with more bands than these is not treated as a colour picture.
_MOST_BANDS, _MOST_BANDS_OF_8_BIT_RGB = 4, 6
# A fourth band counts as alpha only if more than this share of its non-zero pixels is fully opaque.
_LEAST_OPAQUE = 0.1
_FIRST_PAGE = "have several pages, of which only the first is used"
_FIRST_PLANE = "have several slices or time points, of which only the first is used"
_FOURTH_BAND = "have a fourth band that is not alpha, and is dropped. --data.channels 4 keeps it"

# Pillow and tifffile log errors that they also raise. With no handler, Python would print them.
for _name in ("PIL.TiffImagePlugin", "tifffile"):
    logging.getLogger(_name).addHandler(logging.NullHandler())


def read_tiff(data: bytes, max_pixels: int, channels: int, first_channel: bool = False) -> Content:
    """Decode a TIFF: as a viewer's grey or RGB picture if `channels` is 1 or 3, else every band.

    With `first_channel` and 1 or 3 `channels`, a TIFF that has a channel axis gives only its first
    page.
    """
    import tifffile  # It is slow to import, and most datasets do not need it.

    with tifffile.TiffFile(io.BytesIO(data)) as file:
        if not file.series:
            raise UnusableImage("damaged: the TIFF has no page, as if it were cut off")
        # Overviews, thumbnails and masks are skipped, since they only describe another page.
        own = [s for s in file.series if not (s.keyframe.is_reduced or s.keyframe.is_mask)]
        series, *others = own or file.series
        page = series.keyframe
        require_size(page.imagewidth, page.imagelength, max_pixels)
        require_numbers(page.dtype)
        is_shown = channels in SHOWN_CHANNELS
        if page.compression not in tifffile.TIFF.DECOMPRESSORS or (
            is_shown and not _decodes_to_grey_or_rgb(page)
        ):
            return _converted_by_pillow(data, page, is_shown, bool(others) or len(series) > 1)

        ends = map(sum, zip(page.dataoffsets, page.databytecounts, strict=False))
        # libjpeg would silently fill the missing part with grey.
        if page.compression == _JPEG and max(ends) > len(data):
            raise UnusableImage("damaged: the TIFF is truncated")
        nodata = _stated_nodata(page)
        if nodata is not None:
            page.nodata = nodata  # tifffile fills a sparse file's empty tiles with this.
        if first_channel and is_shown and "C" in series.axes:
            values, remark = _first_page(page), _FIRST_PAGE
        else:
            values, remark = _values(series, max_pixels, channels)
        gaps = _gaps(values, nodata, page, file)
        bands = Bands(values, _full_range(page, values), gaps=gaps)
        if is_shown:
            bands, drops_band = _as_shown(bands, page)
            remark = _FOURTH_BAND if drops_band else remark
        turn = TURNS.get(page.tags.valueof(_Tag.Orientation, 1))
        return Content(bands, remark or (_FIRST_PAGE if others else ""), turn)


def _decodes_to_grey_or_rgb(page: Any) -> bool:
    if page.photometric == _YCBCR:  # The JPEG decoder converts YCbCr to RGB by itself.
        return bool(page.compression == _JPEG and page.planarconfig == _INTERLEAVED)
    return page.photometric in (_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB, _PALETTE)


def _converted_by_pillow(data: bytes, page: Any, is_shown: bool, has_more_pages: bool) -> Content:
    """Open a TIFF with Pillow in place of tifffile, or raise `UnusableImage` if that fails too.

    This fallback is needed because tifffile converts no colour spaces, such as CMYK, and lacks a
    few old compressions. It works only if a grey or RGB picture is wanted (`is_shown`).
    """
    space, compression = (getattr(tag, "name", tag) for tag in (page.photometric, page.compression))
    refusal = UnusableImage(
        f"a TIFF of {page.dtype} values in the colour space {space}, with the compression "
        f"{compression}, which cannot be decoded. Save it as RGB or grey, with LZW or Deflate"
    )
    try:
        image = TiffImageFile(io.BytesIO(data))
    except (SyntaxError, ValueError, OSError) as error:
        raise refusal from error
    # Pillow would clip the integer and float modes I and F to 8 bits.
    if not is_shown or image.mode[0] in "IF":
        raise refusal
    require_size(image.width, image.height, page.imagewidth * page.imagelength)
    image.info.pop("xmp", None)  # Pillow fails on an XMP tag that is stored as text.
    return Content(image, _FIRST_PAGE if has_more_pages else "")


def _values(series: Any, max_pixels: int, channels: int) -> tuple[Values, str]:
    """Return a TIFF series' first picture as `[H, W, bands]`, and a remark if there are more.

    The bands are the samples of each pixel in a page, or else the axis that the file calls its
    channels. An axis with no stated meaning holds the bands if its length fits, as in a `.npy`.
    """
    page = series.keyframe
    kept = [(a, n) for a, n in zip(series.axes, series.shape, strict=True) if n > 1 or a in "YX"]
    axes, shape = "".join(axis for axis, _ in kept), [length for _, length in kept]
    has_more_pages = series.size > page.size
    is_named = "Q" not in axes and "Y" in axes and "X" in axes  # tifffile's Q is an unknown axis.
    if len(shape) <= 2 or (page.samplesperpixel > 1 and (is_named or not has_more_pages)):
        return _first_page(page), _FIRST_PAGE if has_more_pages else ""
    # tifffile would fill the missing pages with zeros.
    if any(each is None for each in series.pages):
        if "C" in axes and channels != 1:
            raise UnusableImage(
                "a TIFF that lacks some of the planes that it states. It is cut off, or they are "
                f"in other files. To join several files into one image, {NEEDS_A_DATASET}"
            )
        return _first_page(page), _FIRST_PAGE

    if not is_named or ("C" not in axes and channels not in SHOWN_CHANNELS):
        counts = [3] if channels in SHOWN_CHANNELS else [channels]
        axis = band_axis(shape, series.dtype, max_pixels, counts)
        return bands_last(series.asarray(maxworkers=1).reshape(shape), axis), ""
    if "C" not in axes and axes.endswith("YX"):
        return _first_page(page), _FIRST_PAGE

    require_bytes(series.nbytes)
    stack = series.asarray(maxworkers=1).reshape(shape)
    plane = stack[tuple(slice(None) if axis in "YXC" else 0 for axis in axes)]
    order = [axis for axis in axes if axis in "YXC"]
    plane = plane.transpose([order.index(axis) for axis in "YXC" if axis in order])
    if "C" in axes and channels in SHOWN_CHANNELS and plane.shape[2] != 3:
        raise wrong_bands(plane.shape[2], channels)
    return bands_last(plane, -1), _FIRST_PLANE if plane.size < stack.size else ""


def _first_page(page: Any) -> Values:
    require_bytes(page.nbytes)
    # The axes are: samples in planes, depth, height, width, and interleaved samples.
    values = page.asarray(squeeze=False, maxworkers=1)[:, 0]
    return bands_last(values[0], -1) if len(values) == 1 else bands_last(values[..., 0], 0)


def _full_range(page: Any, values: Values) -> tuple[float, float]:
    """Return the range of values that a TIFF page can hold.

    For unsigned integers it follows the file's bits per sample, such as 4 or 12, which may be fewer
    than the array's dtype has.
    """
    bits = page.bitspersample
    is_packed = page.dtype.kind == "u" and isinstance(bits, int)
    return (0, 2**bits - 1) if is_packed else type_range(values.dtype)


def _stated_nodata(page: Any) -> Any:
    """Return the value that a TIFF page's GDAL tag declares as missing data, in the page's dtype.

    Return None if there is no such tag, or if no pixel of that dtype can have the value.
    """
    text = page.tags.valueof(_GDAL_NODATA)
    try:
        stated = float(str(text).replace(",", "."))
    except ValueError:
        return None
    with np.errstate(over="ignore", invalid="ignore"):
        value = np.float64(stated).astype(page.dtype)
    return value if page.dtype.kind == "f" or float(value) == stated else None


def _gaps(values: Values, nodata: Any, page: Any, file: Any) -> Mask | None:
    """Return a mask of a TIFF's missing values, from GDAL's internal mask or else from `nodata`.

    Return None if the file has neither.
    """
    for mask in (series.keyframe for series in file.series):
        if mask.is_mask and mask is not page and mask.shape == values.shape[:2]:
            return np.broadcast_to(mask.asarray(maxworkers=1)[..., None] == 0, values.shape)
    if nodata is None or page.dtype == bool:
        return None
    gaps: Mask = values == nodata
    # In a photograph, one channel may equal the nodata value by chance, as when it saturates. So a
    # pixel is missing only if all three do.
    if _is_8_bit_rgb(page):
        return np.broadcast_to(gaps[..., :3].all(axis=2, keepdims=True), values.shape)
    return gaps


def _is_8_bit_rgb(page: Any) -> bool:
    return page.photometric in (_RGB, _YCBCR) and page.dtype == np.uint8


def _as_shown(stored: Bands, page: Any) -> tuple[Bands, bool]:
    """Interpret a TIFF's stored bands as a viewer does: as grey or RGB, with any alpha.

    Return the new bands, and whether a further band was dropped.
    """
    values, extra = stored.colors, page.extrasamples
    count = values.shape[2]
    has_alpha = count in (2, 4) and (_ALPHA in extra or _PREMULTIPLIED_ALPHA in extra)
    has_alpha |= count == 4 and page.photometric == _RGB and not extra
    most = _MOST_BANDS_OF_8_BIT_RGB if _is_8_bit_rgb(page) else _MOST_BANDS
    if count > most or (count == 2 and not has_alpha):
        raise wrong_bands(count)
    if has_alpha and count == 4:
        has_alpha = _is_true_alpha(to_levels(values[..., 3], stored.full_range))

    bands = Bands.of(values, stored.full_range, has_alpha)
    if stored.gaps is not None:
        bands = replace(bands, gaps=stored.gaps[..., : bands.colors.shape[2]])
    if page.photometric == _PALETTE and count < 3:
        bands = _looked_up(bands, page)
    if _PREMULTIPLIED_ALPHA in extra:
        bands = _divided_by_alpha(bands)
    is_negative = page.tags.valueof(_Tag.PhotometricInterpretation) == _WHITE_IS_ZERO
    return replace(bands, white_is_zero=is_negative), count > 3 + has_alpha


def _is_true_alpha(levels: Values) -> bool:
    """Return whether a TIFF's fourth band looks like real alpha, which is often fully opaque.

    The tags cannot tell, since tifffile and GDAL write any fourth band as alpha, even infrared.
    """
    return bool(np.count_nonzero(levels == 255) > _LEAST_OPAQUE * np.count_nonzero(levels))


def _looked_up(bands: Bands, page: Any) -> Bands:
    """Return the bands of a palette TIFF with each index replaced by its 8-bit RGB colour."""
    # The standard's palette has 16 bits, but some writers fill it with 8-bit colours.
    palette = page.colormap.T >> (8 if page.colormap.max() > 255 else 0)
    indices = bands.colors[..., 0] // 255 if page.dtype == bool else bands.colors[..., 0]
    colors = palette.astype(np.uint8)[indices]
    gaps = None if bands.gaps is None else np.broadcast_to(bands.gaps, colors.shape)
    alpha = None if bands.alpha is None else to_levels(bands.alpha, bands.full_range)
    return Bands(colors, (0, 255), alpha, gaps=gaps)


def _divided_by_alpha(bands: Bands) -> Bands:
    if bands.alpha is None:
        return bands
    _, opaque = bands.full_range
    opacity = np.where(bands.alpha > 0, bands.alpha / opaque, 1)
    colors = np.minimum(bands.colors / opacity[..., None], opaque)
    return replace(bands, colors=colors.astype(bands.colors.dtype))
