"""The InfoNCE loss against a queue of keys, computed without storing the N x K logits."""

from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from mocofast.kernels.dispatch import INTERPRETED, triton_by_default
from mocofast.kernels.launch import MULTIPROCESSORS, launch, operator, tile

MAX_DIM = 512
_OPERAND_TYPES = {torch.bfloat16: tl.bfloat16, torch.float16: tl.float16, torch.float32: tl.float32}


# The int32 ids of groups of related images: one per query `[N]`, and one per queued key `[K]`.
GroupIds = tuple[Tensor, Tensor]


def in_one_group(of_queries: Tensor, of_keys: Tensor) -> Tensor:
    """Return an `[N, K]` mask of the query-key pairs that are in the same group of related images.

    The arguments hold each query's and each key's group id. An id of -1 means no group, and matches
    nothing.
    """
    return (of_queries[:, None] == of_keys) & (of_keys >= 0)


def info_nce_reference(
    q: Tensor, k: Tensor, queue: Tensor, temperature: float, groups: GroupIds | None = None
) -> tuple[Tensor, Tensor]:
    wide = torch.promote_types(queue.dtype, torch.float32)
    with torch.autocast(q.device.type, enabled=False):
        # The queue is copied, because autograd keeps it for the backward pass and the caller may
        # overwrite the original before then.
        q, k, queue = q.to(wide), k.to(wide), queue.to(wide, copy=True)
        negatives = q @ queue.T
        if groups is not None:
            negatives = negatives.masked_fill(in_one_group(*groups), -torch.inf)
        logits = torch.cat([(q * k).sum(1, keepdim=True), negatives], dim=1) / temperature
        loss = F.cross_entropy(logits, logits.new_zeros(len(q), dtype=torch.int64))
        top1 = (logits.argmax(1) == 0).to(wide).mean()
        return loss, top1


def queue_info_nce(q: Tensor, k: Tensor, queue: Tensor, temperature: float) -> Tensor:
    """Return MoCo's InfoNCE loss for queries `q`, their positive keys `k` and a queue of negatives.

    The loss is the mean cross-entropy of `[q.k, q.queue] / temperature`, with `q.k` as the target.
    `q` and `k` are `[N, C]` and `queue` is `[K, C]`, all with L2-normalised rows. They are
    multiplied in the queue's dtype and summed in fp32. Only `q` gets a gradient. The caller may
    overwrite the queue before `backward()`.
    """
    loss, _ = info_nce_with_top1(q, k, queue, temperature, triton_by_default("info_nce", queue))
    return loss


def info_nce_with_top1(
    q: Tensor,
    k: Tensor,
    queue: Tensor,
    temperature: float,
    in_triton: bool,
    groups: GroupIds | None = None,
) -> tuple[Tensor, Tensor]:
    """Return the InfoNCE loss, and the fraction of queries whose positive key scores highest.

    `groups` gives the ids of groups of related images, for the queries and for the queue. Keys in a
    query's own group are then left out of its negatives.
    """
    if not (q.ndim == queue.ndim == 2 and q.shape == k.shape and q.shape[1] == queue.shape[1]):
        shapes = ", ".join(str(list(tensor.shape)) for tensor in (q, k, queue))
        raise ValueError(f"expected q [N, C], k [N, C] and queue [K, C], got {shapes}")
    if not (len(q) and len(queue) and 0 < q.shape[1] <= MAX_DIM):
        raise ValueError(f"N and K must be at least 1, and C between 1 and {MAX_DIM}")
    if not q.device == k.device == queue.device:
        raise ValueError(f"q, k and queue are on {q.device}, {k.device} and {queue.device}")
    if isinstance(temperature, Tensor) and temperature.requires_grad:
        raise ValueError("temperature gets no gradient, so it cannot be learned: pass a float")
    if not temperature > 0:
        raise ValueError(f"temperature must be positive, got {temperature}")
    q, k, queue = q.to(queue.dtype), k.detach().to(queue.dtype), queue.detach()
    if not in_triton:
        return info_nce_reference(q, k, queue, temperature, groups)
    of_queries, of_queue = groups or (None, None)
    scores, _ = _info_nce(q.contiguous(), k.contiguous(), queue, temperature, of_queries, of_queue)
    loss, top1 = scores.mean(1)
    return loss, top1.detach()


@triton.jit
def _load_keys(
    rows: tl.tensor, present: tl.tensor, columns: tl.tensor, stride: tl.tensor, dim: tl.tensor
) -> tl.tensor:
    inside = present[:, None] & (columns < dim)
    return tl.load(rows + columns.to(tl.int64) * stride, mask=inside, other=0.0)


@triton.jit
def info_nce_stream_kernel(
    q_ptr: tl.tensor,
    queue_ptr: tl.tensor,
    q_groups_ptr: tl.tensor,
    queue_groups_ptr: tl.tensor,
    maxima_ptr: tl.tensor,
    exp_sums_ptr: tl.tensor,
    key_sums_ptr: tl.tensor,
    queries: tl.tensor,
    negatives: tl.tensor,
    dim: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    inverse_temperature: tl.tensor,
    TILES: tl.constexpr,
    CHUNKS: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_C: tl.constexpr,
    OPERAND: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """Compute InfoNCE's partial softmax sums for a block of queries, over one split of the queue.

    This is an online softmax. For queries `q` `[N, C]` and the keys j of `queue` `[K, C]`:

        logit_j = q . queue_j / T
        maximum = max_j logit_j                                  [N, splits]
        exp_sum = sum_j exp(logit_j - maximum)                   [N, splits]
        key_sum = sum_j exp(logit_j - maximum) * queue_j         [N, splits, C]

    If group ids are given, j skips the keys in the query's own group of related images. Vectors
    that are too long for the registers are cut into CHUNKS pieces, one for each program.
    """
    rows = tl.program_id(0).to(tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N)
    split = tl.program_id(1).to(tl.int64)
    chunk = tl.arange(0, BLOCK_C)[None, :]
    columns = tl.program_id(2) * BLOCK_C + chunk
    inside = (rows[:, None] < queries) & (columns < dim)
    q = tl.load(q_ptr + rows[:, None] * dim + columns, mask=inside, other=0.0).to(OPERAND)

    maximum = tl.full([BLOCK_N], float("-inf"), tl.float32)
    exp_sum = tl.zeros([BLOCK_N], tl.float32)
    key_sum = tl.zeros([BLOCK_N, BLOCK_C], tl.float32)
    lanes = tl.arange(0, BLOCK_K)
    if q_groups_ptr is not None:
        q_groups = tl.load(q_groups_ptr + rows, mask=rows < queries, other=-1)
        # A query without a group gets -2, so that it does not match the keys without one, at -1.
        q_groups = tl.where(q_groups < 0, -2, q_groups)
    for step in range(TILES):
        first = (split * TILES + step) * BLOCK_K
        present = lanes < tl.minimum(negatives - first, BLOCK_K).to(tl.int32)
        key_rows = queue_ptr + (first + lanes[:, None]) * row_stride
        keys = _load_keys(key_rows, present, columns, column_stride, dim).to(OPERAND)
        if CHUNKS == 1:
            logits = tl.dot(q, tl.trans(keys), input_precision=PRECISION)
        else:
            logits = tl.zeros([BLOCK_N, BLOCK_K], tl.float32)
            for number in range(CHUNKS):
                at = number * BLOCK_C + chunk
                there = (rows[:, None] < queries) & (at < dim)
                left = tl.load(q_ptr + rows[:, None] * dim + at, mask=there, other=0.0).to(OPERAND)
                right = _load_keys(key_rows, present, at, column_stride, dim).to(OPERAND)
                logits = tl.dot(left, tl.trans(right), logits, input_precision=PRECISION)
        logits = tl.where(present[None, :], logits * inverse_temperature, float("-inf"))
        if q_groups_ptr is not None:
            key_groups = tl.load(queue_groups_ptr + first + lanes, mask=present, other=-1)
            # The masked logit is finite, or a split whose keys are all masked would give NaN. Its
            # weight is rescaled to 0 as soon as any real logit is seen.
            logits = tl.where(q_groups[:, None] == key_groups[None, :], -1e30, logits)
        new_maximum = tl.maximum(maximum, tl.max(logits, 1))
        decay = tl.exp(maximum - new_maximum)
        weights = tl.exp(logits - new_maximum[:, None])
        exp_sum = exp_sum * decay + tl.sum(weights, 1)
        key_sum = tl.dot(
            weights.to(OPERAND), keys, key_sum * decay[:, None], input_precision=PRECISION
        )
        maximum = new_maximum

    slots = rows * tl.num_programs(1) + split
    tl.store(maxima_ptr + slots, maximum, mask=rows < queries)
    tl.store(exp_sums_ptr + slots, exp_sum, mask=rows < queries)
    tl.store(key_sums_ptr + slots[:, None] * dim + columns, key_sum, mask=inside)


@triton.jit
def info_nce_merge_kernel(
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    maxima_ptr: tl.tensor,
    exp_sums_ptr: tl.tensor,
    key_sums_ptr: tl.tensor,
    scores_ptr: tl.tensor,
    q_grad_ptr: tl.tensor,
    splits: tl.tensor,
    dim: tl.tensor,
    inverse_temperature: tl.tensor,
    BLOCK_S: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> None:
    """Compute one query's InfoNCE loss, top-1 hit and gradient from the queue's partial sums.

    The sums from each split of the queue are rescaled to the overall maximum, added up, and
    combined with the query's positive key `k`:

        positive = q . k / T
        denominator = exp(positive - maximum) + exp_sum
        loss = log(denominator) + maximum - positive             scores[0]
        hit = whether the positive is the maximum                scores[1]
        q_grad = (key_sum - exp_sum * k) / (T * denominator)     [N, C]
    """
    row = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, BLOCK_C)
    q = tl.load(q_ptr + row * dim + columns, mask=columns < dim, other=0.0).to(tl.float32)
    k = tl.load(k_ptr + row * dim + columns, mask=columns < dim, other=0.0).to(tl.float32)
    positive = tl.sum(q * k) * inverse_temperature

    slots = row * splits + tl.arange(0, BLOCK_S)
    present = tl.arange(0, BLOCK_S) < splits
    maxima = tl.load(maxima_ptr + slots, mask=present, other=float("-inf"))
    maximum = tl.maximum(tl.max(maxima), positive)
    rescale = tl.exp(maxima - maximum)
    negative_sum = tl.sum(tl.load(exp_sums_ptr + slots, mask=present, other=0.0) * rescale)
    denominator = negative_sum + tl.exp(positive - maximum)
    inside = present[:, None] & (columns[None, :] < dim)
    key_sums_at = key_sums_ptr + slots[:, None] * dim + columns[None, :]
    key_sum = tl.sum(tl.load(key_sums_at, mask=inside, other=0.0) * rescale[:, None], 0)
    q_grad = (key_sum - negative_sum * k) * inverse_temperature / denominator

    tl.store(scores_ptr + row, tl.log(denominator) + (maximum - positive))
    tl.store(scores_ptr + tl.num_programs(0) + row, (positive >= maximum).to(tl.float32))
    tl.store(q_grad_ptr + row * dim + columns, q_grad, mask=columns < dim)


def _tiling(queue: Tensor) -> tuple[int, int, int]:
    """Return how many queries, keys and feature columns one tile of the InfoNCE kernel holds.

    The tiles are the largest that compile without spilling registers.
    """
    dim = int(queue.shape[1])
    columns = min(128, max(16, triton.next_power_of_2(dim)))
    vectorised = queue.stride(1) == 1 and queue.stride(0) % 16 == dim % 16 == 0
    if queue.dtype == torch.float32 or not vectorised:
        # The tiles are smaller here, because each value takes more registers.
        return (32, 32, columns) if dim <= columns else (16, 16, 64)
    return (128, 64, columns) if dim <= columns else (32, 64, columns)


@operator()
def _info_nce(
    q: Tensor,
    k: Tensor,
    queue: Tensor,
    temperature: float,
    q_groups: Tensor | None,
    queue_groups: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """Launch the InfoNCE kernels, and return the queries' scores and gradients.

    The scores `[2, N]` are each query's loss, and 1 or 0 for whether its positive key scored
    highest. The gradients `[N, C]` are those of each query's own loss with respect to that query.
    """
    # The tiling needs concrete sizes, also under `torch.compile`.
    queries, dim, negatives = int(q.shape[0]), int(q.shape[1]), int(queue.shape[0])
    block_n, block_k, block_c = _tiling(queue)
    chunks, padded_dim = triton.cdiv(dim, block_c), triton.next_power_of_2(dim)
    block_n, block_k = tile(on_gpu=block_n, interpreted=128), tile(on_gpu=block_k, interpreted=1024)
    row_blocks, key_blocks = triton.cdiv(queries, block_n), triton.cdiv(negatives, block_k)
    # The queue is cut into enough splits to fill the GPU, but few enough for one program to merge.
    to_fill = triton.cdiv(tile(on_gpu=MULTIPROCESSORS, interpreted=4), row_blocks * chunks)
    wanted_splits = min(to_fill, 16384 // padded_dim)
    tiles = triton.cdiv(key_blocks, wanted_splits)
    splits = triton.cdiv(key_blocks, tiles)

    maxima = q.new_empty((queries, splits), dtype=torch.float32)
    exp_sums = torch.empty_like(maxima)
    key_sums = maxima.new_empty((queries, splits, dim))
    scores, q_grad = maxima.new_empty((2, queries)), maxima.new_empty((queries, dim))
    # The interpreter's 16-bit `tl.dot` is wrong, so it multiplies in fp32.
    operand = tl.float32 if INTERPRETED else _OPERAND_TYPES[queue.dtype]
    launch(
        info_nce_stream_kernel, (row_blocks, splits, chunks),
        q, queue, q_groups, queue_groups, maxima, exp_sums, key_sums,
        queries, negatives, dim, *queue.stride(), 1 / temperature,
        TILES=tiles, CHUNKS=chunks, BLOCK_N=block_n, BLOCK_K=block_k, BLOCK_C=block_c,
        OPERAND=operand, PRECISION="tf32x3",
        num_warps=8, num_stages=2, flops=2 * queries * negatives * dim * (chunks + 1),
    )  # fmt: skip
    launch(
        info_nce_merge_kernel, (queries,),
        q, k, maxima, exp_sums, key_sums, scores, q_grad, splits, dim, 1 / temperature,
        BLOCK_S=triton.next_power_of_2(splits), BLOCK_C=padded_dim, num_warps=8,
    )  # fmt: skip
    return scores, q_grad


def _save_q_grad(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(output[1])


def _backward(ctx: Any, scores_grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    return scores_grad[0, :, None] * ctx.saved_tensors[0], None, None, None, None, None


torch.library.register_autograd("mocofast::info_nce", _backward, setup_context=_save_q_grad)
