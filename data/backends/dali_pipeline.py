"""The DALI graph, for GPU and CPU alike. It holds no state and draws no random numbers.

`color_twist` is not the paper's jitter: it fixes the order, centres contrast on 128, and turns
hue in YIQ. So the colour programs are spelled out here, with a branch for each sample.
"""

from typing import Any

import numpy as np
from nvidia.dali import fn, math, pipeline_def, types
from nvidia.dali.tensors import TensorCPU, TensorListCPU

from mocofast.data.backends.choice import DecoderSettings
from mocofast.data.backends.encoded import EncodedBatch
from mocofast.data.sampling.views import ViewGroup, group_of_each_view, with_places
from mocofast.kernels.color_reference import LUMA, SIGMA, SLOTS, SOLARIZE, ColorOp

Node = Any
# The hardware decoder sets memory aside for images of this side, so that it seldom reallocates.
_EXPECTED_SIDE = 1024

_TO_GREY = np.array([LUMA] * 3, np.float32)
_IDENTITY = np.eye(3, dtype=np.float32)
_PRIMARY_HUES = np.array([0, 1 / 3, 2 / 3], np.float32)


def pipeline_inputs(
    batch: EncodedBatch, with_color: bool, only_the_crops: bool = False
) -> dict[str, TensorListCPU]:
    """In DALI's own types, which it takes as they are. It looks at arrays sample by sample."""
    arrays: dict[str, Any] = {}  # One for each argument, since slicing inside DALI is slow.
    corners = batch.boxes[..., 0:2]
    if only_the_crops:
        start, end = corners.min(1), (corners + batch.boxes[..., 2:4]).max(1)
        arrays |= {"region_start": start.astype(np.int32), "region_end": end.astype(np.int32)}
        corners = corners - start[:, None]
    for view, group in enumerate(group_of_each_view(batch.groups)):
        box, size = batch.boxes[:, view], group.size
        arrays[f"corner{view}"] = corners[:, view].astype(np.int32)
        arrays[f"extent{view}"] = box[:, 2:4].astype(np.int32)
        # A negative width makes the resize flip. `fn.flip` would launch once for each image.
        arrays[f"size{view}"] = np.where(box[:, 4:], [size, -size], [size, size]).astype(np.float32)
        if with_color:
            arrays[f"program{view}"] = np.ascontiguousarray(batch.programs[:, view])
    files = TensorListCPU([TensorCPU(file) for file in batch.files()], contiguous=False)
    return {"files": files} | {name: TensorListCPU(values) for name, values in arrays.items()}


@pipeline_def(enable_conditionals=True, prefetch_queue_depth=1)
def views_pipeline(
    groups: tuple[ViewGroup, ...], on_gpu: bool, with_color: bool, decoder: DecoderSettings
) -> Node:
    """From the `pipeline_inputs` to uint8 `[views, size, size, 3]` for each group and file."""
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
        view = fn.resize(view, size=size, antialias=True, interp_type=interpolation)
        if with_color:
            program = fn.external_source(name=f"program{number}", dtype=types.FLOAT, ndim=1)
            view = _run_program(view, program)
        outputs.append(view)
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


def _run_program(view: Node, program: Node) -> Node:
    for slot in range(SLOTS):
        op, amount = program[slot], program[SLOTS + slot]
        if op == int(ColorOp.BRIGHTNESS):
            view = fn.brightness(view, brightness=amount)
        elif op == int(ColorOp.CONTRAST):
            view = _contrast(view, amount)
        elif op == int(ColorOp.SATURATION):
            blend = amount * types.Constant(_IDENTITY) + (1 - amount) * types.Constant(_TO_GREY)
            view = fn.coord_transform(view, M=blend, dtype=types.UINT8)
        elif op == int(ColorOp.HUE):
            view = _hue(view, amount)
    sigma = program[SIGMA]
    if sigma > 0:
        view = fn.gaussian_blur(view, sigma=sigma)
    if program[SOLARIZE] > 0:
        view = _to_pixels(math.min(view, 255 - view))
    return view


def _to_pixels(values: Node) -> Node:
    return fn.reinterpret(fn.cast(values, dtype=types.UINT8), layout="HWC")


def _contrast(view: Node, amount: Node) -> Node:
    # Arithmetic, because the mean is on the GPU and named arguments must be on the CPU.
    grey = fn.color_space_conversion(view, image_type=types.RGB, output_type=types.GRAY)
    mean = fn.reductions.mean(grey, dtype=types.FLOAT)
    return _to_pixels(amount * view + (1 - amount) * mean)


def _hue(view: Node, amount: Node) -> Node:
    planes = fn.cast(fn.transpose(view, perm=[2, 0, 1]), dtype=types.FLOAT)
    red, green, blue = planes[0], planes[1], planes[2]
    high, low = math.max(math.max(red, green), blue), math.min(math.min(red, green), blue)
    chroma = high - low
    from_red = (chroma + green + blue - red - low) / (6 * chroma + 1e-6)
    hue = from_red * (1.0 - 2.0 * (green < blue)) + amount
    channels = []
    for primary in _PRIMARY_HUES.tolist():
        turns = hue - primary
        fade = math.clamp(6 * math.abs(turns - math.floor(turns + 0.5)) - 1, 0.0, 1.0)
        channels.append(fn.cast(high - chroma * fade, dtype=types.UINT8))
    return fn.stack(*channels, axis=2, axis_name="C")
