"""A DICOM's first frame as a viewer shows it: rescaled, windowed, and with its greys' direction."""

import io
from typing import Any

import numpy as np

from mocofast.data.config import ValueRange
from mocofast.data.images.bands import Bands, Values, type_range
from mocofast.data.images.errors import UnusableImage, library_for, require_size

_FIRST_FRAME = "have several frames, of which only the first is used"


def is_dicom(data: bytes) -> bool:
    return data.startswith(b"DICM", 128)


def read_dicom(data: bytes, max_pixels: int, has_own_range: bool) -> tuple[Bands, str]:
    """Also a remark. The user's own range takes the place of the window, in rescaled units."""
    pydicom = library_for("DICOM", "pydicom", extra="dicom")
    file = pydicom.dcmread(io.BytesIO(data))
    if not any(name in file for name in ("PixelData", "FloatPixelData", "DoubleFloatPixelData")):
        raise UnusableImage("a DICOM with no picture, such as a report or a plan")
    require_size(file.Columns, file.Rows, max_pixels)
    values, space = pydicom.pixels.pixel_array(file, index=0), file.PhotometricInterpretation
    remark = _FIRST_FRAME if int(file.get("NumberOfFrames") or 1) > 1 else ""
    if space == "PALETTE COLOR":
        colors = pydicom.pixels.apply_color_lut(values, file)
        return Bands.of(colors, type_range(colors.dtype)), remark
    if values.ndim == 3:
        return Bands.of(values, (0, 2**file.BitsStored - 1)), remark

    rescale = _of_first_frame(file, "PixelValueTransformationSequence")
    values = pydicom.pixels.apply_modality_lut(values, rescale)
    span: ValueRange = (0, 1)
    if not has_own_range:
        values, span = _windowed(values, _of_first_frame(file, "FrameVOILUTSequence"), pydicom)
    grey = values.astype(np.float32)[..., None]
    return Bands(grey, span, white_is_zero=space == "MONOCHROME1"), remark


def _of_first_frame(file: Any, name: str) -> Any:
    """An enhanced DICOM keeps such settings in a sequence: each frame's, or one for all."""
    for holder in ("PerFrameFunctionalGroupsSequence", "SharedFunctionalGroupsSequence"):
        if file.get(holder) and (found := file.get(holder)[0].get(name)):
            return found[0]
    return file


def _windowed(values: Values, settings: Any, pydicom: Any) -> tuple[Values, ValueRange]:
    """The values, and those of black and white. With no window, a viewer spans the picture's."""
    if table := settings.get("VOILUTSequence"):
        looked_up = pydicom.pixels.apply_voi(np.rint(values).astype(np.int64), settings)
        return looked_up, (0, 2 ** table[0].LUTDescriptor[2] - 1)
    window = [settings.get(name) for name in ("WindowCenter", "WindowWidth")]
    # Of several windows, the first is the default.
    centre, width = (0.0 if each is None else float(np.ravel(each)[0]) for each in window)
    if width < 1e-6:
        low, high = float(np.nanmin(values)), float(np.nanmax(values))
        return values, (low, high if high > low else low + 1)
    function = settings.get("VOILUTFunction") or "LINEAR"
    if function == "SIGMOID":
        return (1 + np.tanh(2 * (values - centre) / width)) / 2, (0, 1)
    # The standard's linear window ends one value short of its width.
    short = 1 if function == "LINEAR" and width > 1 else 0
    return values, (centre - width / 2, centre + width / 2 - short)
