"""The DALI pipeline that decodes, crops, resizes and flips images, on a GPU or on a CPU.

It holds no state and draws no random numbers. Colour changes are left to our own kernel, because
DALI's `color_twist` is not the paper's colour jitter: it has a fixed order of operations, centres
contrast on 128, and rotates hue in YIQ.
"""

from typing import Any

import numpy as np
from nvidia.dali import fn, pipeline_def, types
from nvidia.dali.tensors import TensorCPU, TensorListCPU

from mocofast.data.backends.choice import DecoderSettings
from mocofast.data.backends.encoded import EncodedBatch
from mocofast.data.sampling.views import ViewGroup, group_of_each_view, with_places

Node = Any
# The hardware decoder preallocates for this many pixels per side, so that it seldom reallocates.
_EXPECTED_SIDE = 1024


def pipeline_inputs(batch: EncodedBatch, only_the_crops: bool) -> dict[str, TensorListCPU]:
    """Return the batch's files and crop parameters as the named inputs of `views_pipeline`.

    They are given as DALI's own tensor lists, which it accepts as they are, whereas it would
    inspect NumPy arrays sample by sample. With `only_the_crops`, the inputs also give the region of
    each image to decode.
    """
    arrays: dict[str, Any] = {}  # Each argument gets its own array, since slicing in DALI is slow.
    corners = batch.boxes[..., 0:2]
    if only_the_crops:
        start, end = corners.min(1), (corners + batch.boxes[..., 2:4]).max(1)
        arrays |= {"region_start": start.astype(np.int32), "region_end": end.astype(np.int32)}
        corners = corners - start[:, None]
    for view, group in enumerate(group_of_each_view(batch.groups)):
        box, size = batch.boxes[:, view], group.size
        arrays[f"corner{view}"] = corners[:, view].astype(np.int32)
        arrays[f"extent{view}"] = box[:, 2:4].astype(np.int32)
        # A negative width makes the resize flip. `fn.flip` would launch a kernel for each image.
        arrays[f"size{view}"] = np.where(box[:, 4:], [size, -size], [size, size]).astype(np.float32)
    files = TensorListCPU([TensorCPU(file) for file in batch.files()], contiguous=False)
    return {"files": files} | {name: TensorListCPU(values) for name, values in arrays.items()}


@pipeline_def(prefetch_queue_depth=1)
def views_pipeline(groups: tuple[ViewGroup, ...], on_gpu: bool, decoder: DecoderSettings) -> Node:
    """Define the DALI graph that decodes each file, and crops, resizes and flips its views.

    Its inputs come from `pipeline_inputs`. It has one output for each group of views, which holds
    uint8 `[views, size, size, 3]` for each file.
    """
    # No copy is needed, since `run()` returns only when it has decoded the files.
    files = fn.external_source(name="files", dtype=types.UINT8, ndim=1, no_copy=True)
    picture = _decode(files, on_gpu, decoder)
    outputs = []
    for number, group in enumerate(group_of_each_view(groups)):
        corner = fn.external_source(name=f"corner{number}", dtype=types.INT32, ndim=1)
        extent = fn.external_source(name=f"extent{number}", dtype=types.INT32, ndim=1)
        size = fn.external_source(name=f"size{number}", dtype=types.FLOAT, ndim=1)
        view = fn.slice(picture, start=corner, shape=extent, axes=[0, 1])
        interpolation = types.INTERP_CUBIC if group.is_bicubic else types.INTERP_LINEAR
        outputs.append(fn.resize(view, size=size, antialias=True, interp_type=interpolation))
    return tuple(fn.stack(*outputs[place], axis_name="F") for _, place in with_places(groups))


def _decode(files: Node, on_gpu: bool, decoder: DecoderSettings) -> Node:
    options = {
        "device": "mixed" if on_gpu else "cpu",
        "output_type": types.RGB,
        "adjust_orientation": False,
        "hw_decoder_load": decoder.hardware_share,
        "preallocate_height_hint": _EXPECTED_SIDE,
        "preallocate_width_hint": _EXPECTED_SIDE,
    }
    if not decoder.only_the_crops:
        return fn.decoders.image(files, **options)
    start = fn.external_source(name="region_start", dtype=types.INT32, ndim=1)
    end = fn.external_source(name="region_end", dtype=types.INT32, ndim=1)
    return fn.decoders.image_slice(files, start=start, end=end, axes=[0, 1], **options)
