"""Compiles what the audit of `v2` does not reach, and prints the findings as JSON."""

import json

import torch

from mocofast.bench.audit.machine_code import inspect_variants, variants_of
from mocofast.kernels.batch_norm.layer import batch_norm_relu
from mocofast.kernels.batch_norm.reference import Branch
from mocofast.kernels.check_cases import FoldCase, Noise
from mocofast.kernels.color import apply_color
from mocofast.kernels.crop import crop_and_resize
from mocofast.kernels.info_nce import info_nce_with_top1
from mocofast.kernels.launch import observe_launches

# The most that one block may use.
SHARED_MEMORY = {
    f"sm_{arch}": 1024 * kb for arch, kb in {80: 163, 86: 99, 89: 99, 90: 227, 100: 227}.items()
}
LOSSES = [
    (256, 65536, 128, torch.float32),
    (32, 65536, 128, torch.float16),
    (256, 4096, 256, torch.bfloat16),
    (256, 4096, 512, torch.bfloat16),
    (256, 4096, 512, torch.float32),
    (33, 1001, 100, torch.bfloat16),
    (33, 1001, 300, torch.float32),
]


def record(work):
    launches = []
    with torch.device("meta"), observe_launches(launches.append):
        work()
    return variants_of(launches)


def losses():
    for queries, negatives, dim, dtype in LOSSES:
        q = torch.empty(queries, dim, dtype=dtype)
        info_nce_with_top1(q, q, torch.empty(negatives, dim, dtype=dtype), 0.2, in_triton=True)


def matrix_kernels_of_v2():
    """Only the kernels that multiply matrices use much shared memory."""
    q, queue = (torch.empty(rows, 128, dtype=torch.bfloat16) for rows in (256, 65536))
    info_nce_with_top1(q, q, queue, 0.2, in_triton=True)
    apply_color(torch.empty(2, 224, 224, 3, dtype=torch.uint8), torch.empty(2, 12), in_triton=True)


def bands_and_groups():
    q, queue = (torch.empty(rows, 128, dtype=torch.bfloat16) for rows in (256, 65536))
    groups = tuple(torch.empty(len(each), dtype=torch.int32) for each in (q, queue))
    info_nce_with_top1(q, q, queue, 0.2, True, groups)
    for channels in (1, 13):
        pixels, windows = torch.empty(99, dtype=torch.uint8), torch.empty(2, 7, dtype=torch.int64)
        views = crop_and_resize(pixels, windows, 224, True, channels == 1, channels)
        apply_color(views, torch.empty(2, 12), in_triton=True)


def folds(dtype):
    """The first block of ResNet-50's third stage, which takes every part of every kernel."""
    case = FoldCase(
        shape=(256, 256, 14, 14), width=1024, shortcut_shape=(256, 512, 28, 28),
        projection_stride=2, next_width=256, dtype=dtype, group_size=32, training=True,
    )  # fmt: skip
    return lambda: case.run(case.make_inputs(Noise(torch.device("meta"))))


def huge_batch_norm():
    x = torch.empty(4096, 64, 112, 112, dtype=torch.bfloat16, memory_format=torch.channels_last)
    assert x.numel() > 2**31
    branch = Branch(x.requires_grad_(), torch.empty(64), torch.empty(64))
    for pool in (False, True):
        y = batch_norm_relu(branch, 32, pool=pool, in_triton=True)[0].main
        torch.autograd.grad(y, x, torch.empty_like(y))


if __name__ == "__main__":
    found = {
        "losses": inspect_variants(record(losses), [80, 90, 100]),
        "small cards": inspect_variants(record(matrix_kernels_of_v2), [86, 89]),
        "bands": inspect_variants(record(bands_and_groups), [80, 86, 90, 100]),
        "folds": inspect_variants(record(folds(torch.float16)), [86])
        + inspect_variants(record(folds(torch.float32)), [90]),
        "huge": inspect_variants(record(huge_batch_norm), [90]),
    }
    print(json.dumps(found))
