"""The loss, the optimizers and the loader's kernels in torch, each with a fault chosen by name."""

import pytest
import torch
import torch.nn.functional as F

from mocofast.kernels import color_reference, crop
from mocofast.kernels.color_reference import SIGMA, SLOTS, SOLARIZE, ColorOp
from mocofast.kernels.optim.lars import LarsState
from tests.kernels.planted.layers import TILE_ROWS

OF_THE_LOSS = [
    "the key is not in the denominator",
    "the queue loses its last tile",
    "the queue loses one of 64 splits",
    "the splits are not rescaled to one maximum",
    "the gradient has no term of the key",
    "the gradient has no term of the queue",
    "another query's key",
    "the top-1 ignores the queue",
]


OF_GROUPS = ["groups are ignored", "images that are alone are one group"]


def info_nce_with_top1(fault, q, k, queue, temperature, in_triton, groups):
    q, k, queue = q.float(), k.float(), queue.float()
    if fault == "the queue loses its last tile":
        queue = queue[:-TILE_ROWS]
    if fault == "the queue loses one of 64 splits":
        queue = queue[len(queue) // 64 :]
    positive = (q * fault.of_group(k, "another query's key")).sum(1, keepdim=True) / temperature
    negatives = q @ queue.T / temperature
    if groups and fault != "groups are ignored":
        same = groups[0][:, None] == groups[1][: len(queue)]
        is_group = (groups[0] >= 0) | (fault == "images that are alone are one group")
        negatives = negatives.masked_fill(same & is_group[:, None], -torch.inf)
    hits = (
        positive >= fault.dropped(negatives.amax(1, True), "the top-1 ignores the queue")
    ).float()
    if fault == "the splits are not rescaled to one maximum":
        maximum = negatives.amax(1, True)
        negatives = torch.cat([s - s.amax(1, True) + maximum for s in negatives.chunk(64, 1)], 1)
    positive = fault.gradient_of(positive, lambda: 0 * positive, OF_THE_LOSS[4])
    negatives = fault.gradient_of(negatives, lambda: 0 * negatives, OF_THE_LOSS[5])
    logits = negatives if fault == OF_THE_LOSS[0] else torch.cat([positive, negatives], 1)
    return (logits.logsumexp(1, True) - positive).mean(), hits.mean()


OF_AN_UPDATE = [
    "no weight decay",
    "no momentum",
    "the loss scale is not divided out",
    "the gradient is zeroed",
    "the key encoder stays",
    "the weights' copy is stale",
    "the key encoder's copy is stale",
]
OF_A_SKIPPED_UPDATE = ["a step that is not finite is taken"]
OF_ONE_OPTIMIZER = {
    "sgd": [],
    "lars": ["one norm serves all tensors", "vectors are adapted too"],
    "adamw": ["no bias correction"],
    "muon": [
        "vectors count as matrices",
        "nothing is orthogonalised",
        "vectors take the plain rate",
    ],
}


def update_(reference_, fault, buffers, scalars, state, rule):
    match fault:
        case "no weight decay":
            rule = rule._replace(weight_decay=0.0)
        case "no momentum":
            rule = rule._replace(momentum=1e-9)
        case "the loss scale is not divided out":
            scalars = scalars._replace(loss_scale=torch.ones(()))
        case "vectors count as matrices":
            state = state._replace(is_matrix=torch.ones_like(state.is_matrix))
        case "nothing is orthogonalised":
            state = state._replace(starts={})
        case "vectors take the plain rate":
            state = state._replace(vector_scale=1.0)
        case "the gradient is zeroed":
            buffers = buffers._replace(grad=torch.zeros_like(buffers.grad))
        case "the key encoder stays":
            scalars = scalars._replace(key_rate=torch.zeros(()))
        case "the weights' copy is stale":
            buffers = buffers._replace(weights_copy=None)
        case "the key encoder's copy is stale":
            buffers = buffers._replace(key_copy=None)
        case "a step that is not finite is taken":
            scalars = scalars._replace(finite=torch.tensor(True))
        case "one norm serves all tensors":
            state = LarsState.for_shapes(state.velocity, [state.velocity[None].shape])
        case "vectors are adapted too":
            state = state._replace(is_adapted=torch.ones_like(state.is_adapted))
        case "no bias correction":
            state = state._replace(steps=state.steps + 10**6)
    reference_(buffers, scalars, state, rule)


NO_OPERATION = {f"no {op.name.lower()}": op for op in ColorOp if op}
OF_COLOR = [
    *NO_OPERATION,
    "no blur",
    "no solarizing",
    "another image's program",
    "another image's mean grey",
    "the mean grey loses its last tile",
]


def apply_color(fault, images, programs, in_triton):
    def contrast(planes, amount):
        pixels = planes.flatten(2)
        summed = pixels[..., :-1024] if fault == "the mean grey loses its last tile" else pixels
        mean = fault.of_group(summed.sum(2) / pixels.shape[2], "another image's mean grey")
        grey = (mean @ torch.tensor(color_reference.LUMA)).view(-1, 1, 1, 1)
        return torch.lerp(grey, planes, amount).clamp(0, 255)

    programs = fault.of_group(programs, "another image's program").clone()
    programs[:, :SLOTS] *= programs[:, :SLOTS] != NO_OPERATION.get(fault, -1)
    for place, name in (SIGMA, "no blur"), (SOLARIZE, "no solarizing"):
        programs[:, place] = fault.dropped(programs[:, place], name)
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(color_reference._FUNCTIONS, ColorOp.CONTRAST, contrast)
        patch.setattr(color_reference, "_PIXELS_IN_CACHE", images.numel())
        return color_reference.color_reference(images, programs)


OF_THE_CROP = ["no flip", "no antialiasing", "another view's window", "the last row is lost"]


def crop_and_resize(fault, pixels, windows, size, in_triton, bicubic, channels):
    def interpolate(x, size, mode, antialias):
        resized = resize(x.float(), size, mode=mode, antialias=fault != "no antialiasing")
        return resized.round().clamp(0, 255)

    windows, resize = fault.of_group(windows, "another view's window").clone(), F.interpolate
    windows[:, -1] = fault.dropped(windows[:, -1], "no flip")
    windows[:, -3] -= int(fault == "the last row is lost")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(F, "interpolate", interpolate)
        return crop.crop_reference(pixels, windows, size, bicubic, channels)
