"""A decoding plugin for pydicom, which hands compressed frames to imagecodecs.

pydicom has two plugins of its own for lossless and 12-bit JPEG. pylibjpeg-libjpeg is under the GPL,
and GDCM aborts the whole process on some damaged files. imagecodecs is installed with mocofast, and
has neither drawback. pydicom looks up `is_available` and `decode_frame` by name.
"""

import threading
from typing import Any

import numpy as np

from mocofast.data.images.metadata import JPEG_END

# The UIDs of the transfer syntaxes that this plugin decodes. It leaves out baseline JPEG, which
# pydicom decodes with Pillow, and RLE, which pydicom decodes by itself.
_JPEG = [f"1.2.840.10008.1.2.4.{number}" for number in (51, 57, 70)]
_JPEG_LS = [f"1.2.840.10008.1.2.4.{number}" for number in (80, 81)]
_JPEG_2000 = [f"1.2.840.10008.1.2.4.{number}" for number in (90, 91, 201, 202, 203)]
_LABEL = "imagecodecs"
_registering = threading.Lock()  # pydicom's `add_plugin` is not thread-safe.


def add_plugin(decoder: Any) -> None:
    """Register the imagecodecs plugin with a pydicom decoder, if it supports that transfer syntax.

    The decoder tries pydicom's own plugins first.
    """
    with _registering:
        if is_available(decoder.UID) and _LABEL not in decoder.available_plugins:
            decoder.add_plugin(_LABEL, (__name__, decode_frame.__name__))


def is_available(syntax: str) -> bool:
    return syntax in (*_JPEG, *_JPEG_LS, *_JPEG_2000)


def decode_frame(encoded: bytes, runner: Any) -> bytes:
    """Decode one compressed DICOM frame to raw pixel bytes, with the colours interleaved.

    This also sets options on pydicom's `runner`, to tell it how those bytes are laid out.
    """
    import imagecodecs

    # JPEG, JPEG-LS and JPEG 2000 all end with this marker. Without the check, libjpeg would fill
    # the rest of a truncated frame with grey.
    if JPEG_END not in encoded:
        raise ValueError("the frame is truncated")
    frame: Any
    if runner.transfer_syntax in _JPEG:
        # Equal input and output colour spaces stop libjpeg from converting colours. pydicom
        # converts them later, according to the file's tags.
        space = "RGB" if runner.samples_per_pixel == 3 else None
        frame = imagecodecs.jpeg8_decode(encoded, colorspace=space, outcolorspace=space)
    elif runner.transfer_syntax in _JPEG_LS:
        frame = imagecodecs.jpegls_decode(encoded)
    else:
        frame = imagecodecs.jpeg2k_decode(encoded)
        # OpenJPEG has already converted these two colour spaces to RGB.
        if runner.photometric_interpretation in ("YBR_ICT", "YBR_RCT"):
            runner.set_option("photometric_interpretation", "RGB")
    if frame.shape[:2] != (runner.rows, runner.columns):
        frame = np.moveaxis(frame, 0, -1)  # The colours came in planes.
    runner.set_option("planar_configuration", 0)
    runner.set_option("bits_allocated", 8 * frame.itemsize)
    return bytes(frame.tobytes())
