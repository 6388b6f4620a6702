"""The base of the `dali` and `nvjpeg` backends, which decode whole batches of encoded files.

It sends plain JPEGs to the batch decoder and all other files to Pillow. If the decoder fails on a
batch, Pillow decodes that batch again.
"""

import logging
from abc import abstractmethod
from collections import deque
from collections.abc import Container, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from mocofast.data.backends.backend import Backend, Prepared
from mocofast.data.backends.choice import LoaderSettings
from mocofast.data.cache.shared import SharedImages
from mocofast.data.decode import plain_jpeg_size
from mocofast.data.randomness import Ints
from mocofast.data.sampling.sampler import Plan
from mocofast.data.sampling.views import ViewGroup, group_of_each_view
from mocofast.data.source import Source
from mocofast.data.unusable import Unusable, load_all
from mocofast.kernels.color_reference import LUMA

log = logging.getLogger(__name__)

MOST_DECODED_BYTES = 1 << 30  # The most pixel data that one loader thread decodes at a time.
_RECENT_BATCHES, _REPAIRS_TO_REPORT = 20, 3
# DALI and nvJPEG raise a plain RuntimeError when memory runs out, so its text has to be matched.
_OUT_OF_MEMORY = ("out of memory", "can't allocate", "bad_alloc", "allocator_failure")


@dataclass(frozen=True)
class EncodedBatch:
    """A batch of encoded image files and their crop boxes, ready for a batch decoder.

    Each file is either a plain JPEG, or a PPM that holds views already cropped on the CPU.
    """

    data: NDArray[np.uint8]  # The files' bytes, back to back.
    offsets: Ints  # [images + 1]: file i is data[offsets[i]:offsets[i + 1]]
    is_jpeg: NDArray[np.bool_]
    sizes: Ints  # [images, 2]: height and width
    boxes: Ints  # [images, views, 5]: top, left, height, width and flip
    groups: tuple[ViewGroup, ...]

    def files(self) -> list[NDArray[np.uint8]]:
        return [self.data[start:end] for start, end in pairwise(self.offsets.tolist())]

    def parts(self, most_bytes: int) -> Iterator["EncodedBatch"]:
        """Split the batch into consecutive parts that each decode to at most `most_bytes`.

        An image that is larger than that forms a part by itself.
        """
        decoded_up_to = np.concatenate([[0], np.cumsum(3 * self.sizes.prod(1))])
        start = 0
        while start < len(self.sizes):
            fitting = np.searchsorted(decoded_up_to, decoded_up_to[start] + most_bytes, "right") - 1
            end = max(int(fitting), start + 1)
            yield replace(
                self,
                offsets=self.offsets[start : end + 1],
                is_jpeg=self.is_jpeg[start:end],
                sizes=self.sizes[start:end],
                boxes=self.boxes[start:end],
            )
            start = end


class _File(NamedTuple):
    content: bytes
    is_jpeg: bool
    size: tuple[int, int]


def _stacked_boxes(groups: tuple[ViewGroup, ...]) -> list[list[int]]:
    """Return the box of each view in a PPM that holds an image's views, one below the other.

    A box is `[top, left, height, width, flip]`.
    """
    sides = [view.size for view in group_of_each_view(groups)]
    return [[sum(sides[:number]), 0, side, side, 0] for number, side in enumerate(sides)]


def _as_ppm(groups: list[Tensor]) -> _File:
    width = max(views.shape[2] for views in groups)
    rows = torch.cat([F.pad(v.flatten(0, 1), (0, 0, 0, width - v.shape[2])) for v in groups])
    rows = rows.expand(-1, -1, 3)  # The decoders return RGB even for grey files.
    header = f"P6 {width} {len(rows)} 255\n".encode()
    return _File(header + rows.numpy().tobytes(), False, (len(rows), width))


def _as_grey(views: Tensor) -> Tensor:
    red, green, blue = views.split(1, dim=-1)
    grey: Tensor = (red * LUMA[0]).add_(green, alpha=LUMA[1]).add_(blue, alpha=LUMA[2])
    return grey.round_().to(torch.uint8)


class EncodedBackend(Backend[EncodedBatch]):
    def __init__(
        self, source: Source, settings: LoaderSettings, cache: SharedImages | None = None
    ) -> None:
        assert cache is None, "only images that the host decodes are cached"
        super().__init__(source, settings)
        self._recent_repairs: deque[bool] = deque(maxlen=_RECENT_BATCHES)
        self._repairs_reported = False

    @abstractmethod
    def decode_views(self, batch: EncodedBatch) -> list[Tensor]:
        """Decode and crop the batch, and return one uint8 RGB tensor for each group of views.

        Raise RuntimeError if the decoder fails on any file.
        """

    def prepare(self, plan: Plan, on_host: Container[int] = ()) -> Prepared[EncodedBatch]:
        """Read the plan's files, and pack them with their crop boxes into an `EncodedBatch`.

        Plain JPEGs stay encoded. All other files, and those at the rows in `on_host`, are decoded
        with Pillow and cropped here, on the CPU.
        """
        unusable: list[Unusable] = []
        files = list(load_all(self.source, plan, partial(self._as_file, plan, on_host), unusable))

        is_jpeg = np.array([file.is_jpeg for file in files])
        sizes = np.array([file.size for file in files])
        # The crops are drawn on the downscaled image's pixel grid and then scaled up, so that they
        # match those of the backends that downscale images.
        resolution = self.settings.resolution
        factors = np.array([[resolution.factor(*file.size) if resolution else 1] for file in files])
        boxes = plan.crops.boxes(slice(None), sizes // factors)
        boxes[..., :4] *= factors[..., None]
        boxes[~is_jpeg] = _stacked_boxes(plan.groups)
        contents = [file.content for file in files]
        data = np.frombuffer(bytearray().join(contents), np.uint8)
        offsets = np.cumsum([0, *map(len, contents)])
        batch = EncodedBatch(data, offsets, is_jpeg, sizes, boxes, plan.groups)
        return Prepared(plan, batch, unusable)

    def _as_file(self, plan: Plan, on_host: Container[int], row: int, data: bytes) -> _File:
        if row not in on_host and (size := plain_jpeg_size(data, self.settings.max_pixels)):
            return _File(data, True, size)
        return _as_ppm(self.views_on_host(data, plan, row))

    def finish(self, prepared: Prepared[EncodedBatch]) -> list[Tensor]:
        try:
            views = self._decode_in_parts(prepared.payload)
        except RuntimeError as error:
            if any(words in str(error).lower() for words in _OUT_OF_MEMORY):
                raise torch.OutOfMemoryError(str(error)) from error
            # One bad file fails the whole batch, so Pillow decodes every file to find it. An error
            # with any other cause is raised again by the second attempt.
            repaired = self.prepare(prepared.plan, on_host=range(len(prepared.plan.ids)))
            views = self._decode_in_parts(repaired.payload)
            prepared.unusable, prepared.decoder_error = repaired.unusable, str(error)
        self._report_frequent_repairs(prepared.decoder_error)
        return list(map(_as_grey, views)) if self.settings.channels == 1 else views

    def _decode_in_parts(self, batch: EncodedBatch) -> list[Tensor]:
        """Decode the batch in parts of limited size, and return the parts' views joined together.

        Decoded all at once, 256 photographs of 12 megapixels would take 9 GB.
        """
        parts = [self.decode_views(part) for part in batch.parts(MOST_DECODED_BYTES)]
        return [torch.cat(each) for each in zip(*parts, strict=True)] if parts[1:] else parts[0]

    def _report_frequent_repairs(self, error: str | None) -> None:
        self._recent_repairs.append(error is not None)
        repairs = self._recent_repairs.count(True)
        if error and repairs >= _REPAIRS_TO_REPORT and not self._repairs_reported:
            self._repairs_reported = True
            log.warning(
                f"The {self.settings.backend} decoder failed on {repairs} of the last "
                f"{len(self._recent_repairs)} batches, and Pillow redid them, far more slowly. "
                "Look for damaged files with `mocofast data scan`, or use --data.backend cpu. "
                f"The decoder said: {error}"
            )
