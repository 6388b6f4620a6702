"""The `nvjpeg` backend: torchvision's batched GPU decoder, then one launch of the crop kernel."""

import threading

import numpy as np
import torch
from torch import Tensor
from torchvision import io

from mocofast.data.backends.backend import crop_windows, interleaved_strides
from mocofast.data.backends.encoded import EncodedBackend, EncodedBatch
from mocofast.data.transfer import upload

_DECODER = threading.Lock()  # torchvision has one decoder for the whole process.


class NvjpegBackend(EncodedBackend):
    def decode_views(self, batch: EncodedBatch) -> list[Tensor]:
        files = [torch.from_numpy(file) for file in batch.files()]
        strides, counts = interleaved_strides(batch.sizes), 3 * batch.sizes.prod(1)
        jpegs = [files[row] for row in np.flatnonzero(batch.is_jpeg)]
        with _DECODER:
            decoded = iter(
                io.decode_jpeg(jpegs, io.ImageReadMode.RGB, self.device) if jpegs else []
            )
        pictures = []
        for row, file in enumerate(files):
            if batch.is_jpeg[row]:
                picture = next(decoded)
                strides[row] = picture.stride()  # The GPU's decoder returns planar channels.
                pictures.append(picture.as_strided((int(counts[row]),), (1,)))
            else:
                pixels_after_header = file[-counts[row] :]
                pictures.append(upload(pixels_after_header, self.device))
        windows = upload(crop_windows(batch.boxes, counts.cumsum() - counts, strides), self.device)
        groups = self.crop(torch.cat(pictures), windows, batch.groups, channels=3)
        if windows.is_cuda:
            # Wait for the crop, since the decoder's own stream would not wait before it overwrote
            # these buffers.
            torch.cuda.current_stream().synchronize()
        return groups
