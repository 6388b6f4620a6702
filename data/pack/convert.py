"""The optional shrinking and re-encoding of images in `data pack`, which otherwise copies bytes."""

import io
from collections.abc import Iterable
from dataclasses import dataclass

from PIL import Image

from mocofast.base.errors import UsageError
from mocofast.data.config import DataConfig
from mocofast.data.decode import Picture, plain_jpeg_size, read_picture
from mocofast.data.images.contrast import Contrast, ContrastTally, measure
from mocofast.data.images.errors import UnusableImage
from mocofast.data.images.metadata import JPEG_START

_JPEG_QUALITY = 95


@dataclass(frozen=True)
class Converter:
    config: DataConfig
    max_side: int | None
    as_jpeg: bool = False

    def __post_init__(self) -> None:
        if self.config.channels != 3 and (self.max_side or self.as_jpeg or self.config.value_range):
            raise UsageError(
                "--max_side, --jpeg and --value_range store RGB, so they cannot go with "
                "--channels. Leave them out, and the files are packed as they are."
            )

    def convert(self, data: bytes) -> bytes:
        """Return the bytes to pack for an image file: the original ones, or a re-encoded image.

        Raise `UnusableImage` if the file cannot be used as an image.
        """
        if self.max_side is None and plain_jpeg_size(data, self.config.max_pixels):
            # Only the header was checked. As in training, damage further in shows only on decoding.
            return data
        picture = self._read(data)
        is_large = self.max_side is not None and max(picture.pixels.shape[:2]) > self.max_side
        to_jpeg = is_large or (self.as_jpeg and not data.startswith(JPEG_START))
        if picture.deep is None:
            return self._encode(picture, to_jpeg) if to_jpeg else data
        # With a value range, all files of more than 8 bits become 8-bit, so that training needs no
        # range. Without one, a file that would lose its contrast in 8 bits is kept as it is.
        if self.config.value_range or (to_jpeg and not self._contrast(picture).is_ruined):
            return self._encode(picture, to_jpeg)
        return data

    def refuse_flat(self, files: Iterable[tuple[str, bytes]], source: str) -> None:
        """Raise `UsageError` if converting the dataset to 8 bits would ruin its contrast.

        `files` is a sample of (path, bytes) pairs, which is checked before any file is converted.
        """
        if self.max_side is None and self.config.value_range is None and not self.as_jpeg:
            return
        tally = ContrastTally(self.config.value_range)
        for path, data in files:
            try:
                tally.add(self._contrast(self._read(data)), path)
            except UnusableImage:
                continue
        if tally.mixed_scales() or tally.needs_a_range():
            raise UsageError(f"In {source}, {tally.findings('sampled images')[0]}")

    def _read(self, data: bytes) -> Picture:
        config = self.config
        return read_picture(
            data, config.max_pixels, config.value_range, config.channels, self._may_shrink
        )

    def _may_shrink(self, height: int, width: int) -> float:
        """Return the largest factor by which the JPEG decoder may downscale an image of this size.

        The decoded image keeps at least twice the stored resolution, as in Pillow's own thumbnails.
        """
        return max(height, width) / (2 * self.max_side) if self.max_side else 1

    def _contrast(self, picture: Picture) -> Contrast:
        return measure(picture.pixels, picture.deep, self.config.value_range)

    def _encode(self, picture: Picture, to_jpeg: bool) -> bytes:
        image, file = Image.fromarray(picture.pixels), io.BytesIO()
        if self.max_side is not None:
            image.thumbnail((self.max_side, self.max_side), Image.Resampling.LANCZOS)
        if to_jpeg:
            image.save(file, "JPEG", quality=_JPEG_QUALITY)
        else:
            image.save(file, "PNG")
        return file.getvalue()
