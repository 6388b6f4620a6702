"""A decoding plugin for pydicom, which hands compressed frames to imagecodecs.

pydicom has two plugins of its own for lossless and 12-bit JPEG. pylibjpeg-libjpeg is under the GPL,
and GDCM aborts the whole process on some damaged files. imagecodecs is installed with mocofast, and
has neither drawback. pydicom looks up `is_available` and `decode_frame` by name.
"""

import threading
from typing import Any

import numpy as np

from mocofast.data.images.metadata import JPEG_END

# Transfer syntaxes. pydicom decodes baseline JPEG with Pillow, and RLE by itself.
_JPEG = [f"1.2.840.10008.1.2.4.{number}" for number in (51, 57, 70)]
_JPEG_LS = [f"1.2.840.10008.1.2.4.{number}" for number in (80, 81)]
_JPEG_2000 = [f"1.2.840.10008.1.2.4.{number}" for number in (90, 91, 201, 202, 203)]
_LABEL = "imagecodecs"
_registering = threading.Lock()  # pydicom's `add_plugin` is not safe for threads.


def add_plugin(decoder: Any) -> None:
    """Let pydicom's decoder of one transfer syntax try this plugin, after its own."""
    with _registering:
        if is_available(decoder.UID) and _LABEL not in decoder.available_plugins:
            decoder.add_plugin(_LABEL, (__name__, decode_frame.__name__))


def is_available(syntax: str) -> bool:
    return syntax in (*_JPEG, *_JPEG_LS, *_JPEG_2000)


def decode_frame(encoded: bytes, runner: Any) -> bytes:
    """Return the frame's samples, interleaved, and tell pydicom's `runner` how they are stored."""
    import imagecodecs

    # All three formats end with this marker. libjpeg would fill a cut frame's rest with grey.
    if JPEG_END not in encoded:
        raise ValueError("the frame is truncated")
    frame: Any
    if runner.transfer_syntax in _JPEG:
        # With equal spaces libjpeg converts nothing. pydicom does that, by the file's tags.
        space = "RGB" if runner.samples_per_pixel == 3 else None
        frame = imagecodecs.jpeg8_decode(encoded, colorspace=space, outcolorspace=space)
    elif runner.transfer_syntax in _JPEG_LS:
        frame = imagecodecs.jpegls_decode(encoded)
    else:
        frame = imagecodecs.jpeg2k_decode(encoded)
        if runner.photometric_interpretation in ("YBR_ICT", "YBR_RCT"):  # OpenJPEG undoes those.
            runner.set_option("photometric_interpretation", "RGB")
    if frame.shape[:2] != (runner.rows, runner.columns):
        frame = np.moveaxis(frame, 0, -1)  # The colours came in planes.
    runner.set_option("planar_configuration", 0)
    runner.set_option("bits_allocated", 8 * frame.itemsize)
    return bytes(frame.tobytes())
