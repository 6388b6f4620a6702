"""The `dali` backend: our sampler's files and parameters, fed through the DALI pipeline."""

import threading
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from mocofast.data.config import DataConfig
from mocofast.data.dali_pipeline import views_pipeline
from mocofast.data.encoded_backend import EncodedBackend, EncodedBatch
from mocofast.data.index import Index
from mocofast.data.sampler import Plan
from mocofast.data.workers import available_cores

_BUILDING = threading.Lock()


class DaliBackend(EncodedBackend):
    def __init__(self, index: Index, config: DataConfig, device: torch.device) -> None:
        super().__init__(index, config, device)
        self._idle: list[tuple[tuple[int, int], Any]] = []

    def decode_batch(self, batch: EncodedBatch, plan: Plan) -> Tensor:
        shape = len(plan.ids), plan.views
        pipeline = self._take_pipeline(shape)
        parameters = np.concatenate([batch.boxes, plan.programs], axis=2, dtype=np.float32)
        (output,) = pipeline.run(
            files=[file.numpy() for file in batch.files()], parameters=parameters
        )
        # DALI reuses a buffer once it is released, whatever torch's streams still have to read.
        views = from_dlpack(output.as_tensor()).clone()
        if views.is_cuda:
            torch.cuda.current_stream().synchronize()
        self._idle.append((shape, pipeline))  # A pipeline that raised is dead, and is dropped.
        return views

    def _take_pipeline(self, shape: tuple[int, int]) -> Any:
        """With a pipeline for each thread, one's host work overlaps another's GPU work."""
        with _BUILDING:
            while self._idle:
                built_for, pipeline = self._idle.pop()
                if built_for == shape:
                    return pipeline
            on_gpu = self.device.type == "cuda"
            pipeline = views_pipeline(
                views=shape[1],
                size=self.config.image_size,
                on_gpu=on_gpu,
                with_color=self.config.color == "dali",
                batch_size=shape[0],
                num_threads=min(8, available_cores()),
                device_id=self.device.index if on_gpu else None,
            )
            pipeline.build()
            return pipeline
