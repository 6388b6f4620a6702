"""The `dali` backend: a DALI pipeline decodes and crops the files that our sampler has chosen."""

import threading
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from mocofast.data.backends.choice import LoaderSettings
from mocofast.data.backends.dali_pipeline import pipeline_inputs, views_pipeline
from mocofast.data.backends.encoded import EncodedBackend, EncodedBatch
from mocofast.data.cache.shared import SharedImages
from mocofast.data.parallel.workers import available_cores
from mocofast.data.sampling.views import ViewGroup
from mocofast.data.source import Source

_BUILDING = threading.Lock()


class _Built(NamedTuple):
    pipeline: Any
    most_images: int
    groups: tuple[ViewGroup, ...]


class DaliBackend(EncodedBackend):
    def __init__(
        self, source: Source, settings: LoaderSettings, cache: SharedImages | None = None
    ) -> None:
        super().__init__(source, settings, cache)
        # Each thread takes a pipeline of its own, so that one thread's CPU work overlaps another's
        # GPU work.
        self._idle: list[_Built] = []

    def decode_views(self, batch: EncodedBatch) -> list[Tensor]:
        built = self._take_pipeline(len(batch.boxes), batch.groups)
        outputs = built.pipeline.run(**pipeline_inputs(batch, self.settings.decoder.only_the_crops))
        # The outputs are copied, because DALI reuses a released buffer even if torch's streams have
        # yet to read it.
        groups = [from_dlpack(output.as_tensor()).clone() for output in outputs]
        if groups[0].is_cuda:
            torch.cuda.current_stream().synchronize()
        self._idle.append(built)  # A pipeline that raised is unusable, and is never put back.
        return groups

    def _take_pipeline(self, images: int, groups: tuple[ViewGroup, ...]) -> _Built:
        with _BUILDING:
            while self._idle:
                built = self._idle.pop()
                if built.most_images >= images and built.groups == groups:
                    return built
            on_gpu = self.device.type == "cuda"
            pipeline = views_pipeline(
                groups=groups,
                on_gpu=on_gpu,
                decoder=self.settings.decoder,
                batch_size=images,
                num_threads=min(self.settings.decoder.threads, available_cores()),
                device_id=self.device.index if on_gpu else None,
            )
            pipeline.build()
            return _Built(pipeline, images, groups)
