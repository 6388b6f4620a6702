"""Reading a DICOM's first frame as a viewer shows it: rescaled, windowed, with black padding."""

import io
import warnings
from typing import Any

import numpy as np

from mocofast.data.config import ValueRange
from mocofast.data.images.bands import Bands, Mask, Values, type_range
from mocofast.data.images.dicom_codecs import add_plugin
from mocofast.data.images.errors import UnusableImage, library_for, require_size

DICOM_HEADER_BYTES = 132
_FIRST_FRAME = "have several frames, of which only the first is used"
# The prefixes of the tags for pixel data and padding: for integers, floats and doubles.
_NUMBER_KINDS = ("", "Float", "DoubleFloat")

# pydicom warns of each flaw that it works around, but does not name the file, so this is noise.
warnings.filterwarnings("ignore", category=UserWarning, module=r"pydicom\.")


def is_dicom(data: bytes) -> bool:
    return data.startswith(b"DICM", 128)


def read_dicom(data: bytes, max_pixels: int, has_own_range: bool) -> tuple[Bands, str]:
    """Decode a DICOM's first frame, and return its bands with a remark if it has more frames.

    `has_own_range` says that the user has set `data.value_range`. The file's window is then not
    applied, and the user's range refers to the rescaled values, such as Hounsfield units.
    """
    pydicom = library_for("DICOM", "pydicom", extra="dicom")
    file = pydicom.dcmread(io.BytesIO(data))
    if not any(f"{kind}PixelData" in file for kind in _NUMBER_KINDS):
        raise UnusableImage("a DICOM with no picture, such as a report or a plan")
    require_size(file.Columns, file.Rows, max_pixels)
    _require_decoder(file.file_meta.TransferSyntaxUID, pydicom)
    stored, space = pydicom.pixels.pixel_array(file, index=0), file.PhotometricInterpretation
    remark = _FIRST_FRAME if int(file.get("NumberOfFrames") or 1) > 1 else ""
    if space == "PALETTE COLOR":
        colors = pydicom.pixels.apply_color_lut(stored, file)
        return Bands.of(colors, type_range(colors.dtype)), remark
    if stored.ndim == 3:
        return Bands.of(stored, (0, 2**file.BitsStored - 1)), remark

    padding = _padding(stored, file)
    # pydicom computes a lookup table's indices in the array's own dtype, where they could overflow.
    values = stored if stored.dtype.kind == "f" else stored.astype(np.int64)
    rescale = _of_first_frame(file, "PixelValueTransformationSequence")
    values = pydicom.pixels.apply_modality_lut(values, rescale)
    span: ValueRange = (0, 1)
    if not has_own_range:
        settings = _of_first_frame(file, "FrameVOILUTSequence")
        values, span = _windowed(values, settings, padding, file.original_encoding[1])
    is_negative = space == "MONOCHROME1" or file.get("PresentationLUTShape") == "INVERSE"
    grey = values.astype(np.float32)[..., None]
    return Bands(grey, span, white_is_zero=is_negative, gaps=padding[..., None]), remark


def _require_decoder(syntax: Any, pydicom: Any) -> None:
    try:
        add_plugin(pydicom.pixels.get_decoder(syntax))
    except NotImplementedError as error:
        raise UnusableImage(
            f"a DICOM in the transfer syntax '{syntax.name}', for which pydicom has no decoder. "
            "Export it uncompressed"
        ) from error


def _padding(stored: Values, file: Any) -> Mask:
    """Return a mask of a DICOM's padding pixels, such as those outside a CT scan's circle."""
    for kind in _NUMBER_KINDS:
        if (value := file.get(f"{kind}PixelPaddingValue")) is not None:
            limit = file.get(f"{kind}PixelPaddingRangeLimit")
            # Scanners often store a negative padding value as unsigned. The cast restores its sign.
            ends = np.array([value, value if limit is None else limit]).astype(stored.dtype)
            return np.asarray((ends.min() <= stored) & (stored <= ends.max()))
    return np.zeros(stored.shape, bool)


def _of_first_frame(file: Any, name: str) -> Any:
    """Return the DICOM dataset that holds the first frame's settings of the sequence `name`.

    An enhanced DICOM keeps them in a nested sequence, either per frame or shared by all frames. For
    any other DICOM the result is `file` itself.
    """
    for holder in ("PerFrameFunctionalGroupsSequence", "SharedFunctionalGroupsSequence"):
        if file.get(holder) and (found := file.get(holder)[0].get(name)):
            return found[0]
    return file


def _windowed(
    values: Values, settings: Any, padding: Mask, is_little_endian: bool
) -> tuple[Values, ValueRange]:
    """Return the values to display, and the (black, white) range that the DICOM's window gives.

    A VOI lookup table or a sigmoid window is applied to the values, and a linear window only sets
    the range. With no window, the range is the minimum and maximum outside the padding.
    """
    if (tables := settings.get("VOILUTSequence")) and tables[0].get("LUTData"):
        return _looked_up(values, tables[0], is_little_endian)
    window = [settings.get(name) for name in ("WindowCenter", "WindowWidth")]
    # Of several windows, the first is the default.
    centre, width = (0.0 if each is None else float(np.ravel(each)[0]) for each in window)
    if width < 1e-6:
        data = values[~padding & np.isfinite(values)]
        low, high = (float(data.min()), float(data.max())) if data.size else (0, 1)
        return values, (low, high if high > low else low + 1)
    function = settings.get("VOILUTFunction") or "LINEAR"
    if function == "SIGMOID":
        return (1 + np.tanh(2 * (values - centre) / width)) / 2, (0, 1)
    # The standard's linear window ends one value short of its width.
    short = 1 if function == "LINEAR" and width > 1 else 0
    return values, (centre - width / 2, centre + width / 2 - short)


def _looked_up(values: Values, table: Any, is_little_endian: bool) -> tuple[Values, ValueRange]:
    """Apply a DICOM VOI lookup table, and return the new values with their (black, white) range.

    pydicom 3.0's `apply_voi` is not used, because it wraps indices at 256 for an 8-bit table.
    """
    count, first, bits = table.LUTDescriptor
    count, entries = count % 2**16 or 2**16, table.LUTData
    if isinstance(entries, bytes):  # Entries of 8 bits may have a byte each, or a word each.
        word = "<u2" if is_little_endian else ">u2"
        entries = np.frombuffer(entries, word if len(entries) >= 2 * count else "u1", count)
    # The table's first input value is negative, but was stored as unsigned.
    if first >= 2**15 and values.min() < 0:
        first -= 2**16
    shown = np.take(np.asarray(entries), np.rint(values).astype(np.int64) - first, mode="clip")
    return shown, (0, 2 ** max(bits, int(np.max(entries)).bit_length()) - 1)
