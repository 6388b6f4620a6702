"""The momentum (EMA) update of the key encoder, in one kernel launch for all its parameters."""

from collections import OrderedDict
from collections.abc import Hashable, Iterable

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch._prims_common import is_non_overlapping_and_dense_or_false as is_dense

from mocofast.kernels.dispatch import triton_by_default
from mocofast.kernels.launch import launch, operator, tile

# A CUDA graph remembers only the address of a table from `_chunk_table`, so a table that a graph
# has captured must never be freed.
_captured_tables: dict[int, Tensor] = {}
_recent_tables: OrderedDict[Hashable, Tensor] = OrderedDict()
_MOST_RECENT_TABLES = 64


def ema_reference_(keys: list[Tensor], queries: list[Tensor], momentum: float) -> None:
    for key, query in zip(keys, queries, strict=True):
        if key.is_floating_point():
            key.lerp_(query.to(key.dtype), 1 - momentum)
        else:
            key.copy_(query)


@torch.no_grad()
def ema_update_(
    key_params: Iterable[Tensor], query_params: Iterable[Tensor], momentum: float
) -> None:
    """Set `key = momentum * key + (1 - momentum) * query` in place, for each pair of tensors.

    Integer tensors, such as the batch counter in a BatchNorm's `state_dict()`, are copied instead.
    """
    keys, queries = list(key_params), list(query_params)
    if len(keys) != len(queries):
        raise ValueError(f"got {len(keys)} key tensors but {len(queries)} query tensors")
    if not 0 <= momentum <= 1:
        raise ValueError(f"momentum must be between 0 and 1, got {momentum}")
    for position, (key, query) in enumerate(zip(keys, queries, strict=True)):
        if key.shape != query.shape:
            raise ValueError(f"pair {position} has shapes {key.shape} and {query.shape}")
        if not key.device == query.device == keys[0].device:
            raise ValueError(f"pair {position} is not on {keys[0].device}, as the first key is")
        if key.is_floating_point() and key.dtype not in (torch.float32, torch.float64):
            raise ValueError(f"key {position} is {key.dtype}, which loses the update: use float32")
    if keys and triton_by_default("ema", keys[0]):
        _ema_update(keys, queries, momentum)
    else:
        ema_reference_(keys, queries, momentum)


@triton.jit
def ema_kernel(chunks: tl.tensor, rate: tl.tensor, BLOCK: tl.constexpr) -> None:
    """Apply the momentum update to one chunk of at most BLOCK fp32 numbers per program.

    The update is `key += rate * (query - key)`, where `rate` is 1 - momentum. `chunks` is
    `[programs, 3]`: each chunk's key address, query address and element count.
    """
    chunk = chunks + tl.program_id(0) * 3
    key_address, query_address, count = tl.load(chunk), tl.load(chunk + 1), tl.load(chunk + 2)
    keys = key_address.to(tl.pointer_type(tl.float32))
    queries = query_address.to(tl.pointer_type(tl.float32))
    lanes = tl.arange(0, BLOCK)
    if (count == BLOCK) & ((key_address | query_address) % 16 == 0):
        # Only a whole, aligned chunk can use 128-bit loads.
        aligned_keys = tl.multiple_of(key_address.to(tl.pointer_type(tl.float32)), 16)
        aligned_queries = tl.multiple_of(query_address.to(tl.pointer_type(tl.float32)), 16)
        key = tl.load(aligned_keys + lanes)
        tl.store(aligned_keys + lanes, key + rate * (tl.load(aligned_queries + lanes) - key))
    else:
        inside = lanes < count
        key = tl.load(keys + lanes, mask=inside)
        tl.store(
            keys + lanes, key + rate * (tl.load(queries + lanes, mask=inside) - key), mask=inside
        )


def _block() -> int:
    return tile(on_gpu=4096, interpreted=1 << 16)


def _chunk_table(keys: list[Tensor], queries: list[Tensor]) -> Tensor | None:
    """Return the table that divides the tensors into chunks for `ema_kernel`, using a cache.

    The table has one row per program: key address, query address, element count. Return None if it
    is not cached and a CUDA graph is being captured, since a capture allows no upload to the GPU.
    """
    device, block = keys[0].device, _block()
    spans = tuple(
        (key.data_ptr(), query.data_ptr(), key.numel())
        for key, query in zip(keys, queries, strict=True)
    )
    capturing = device.type == "cuda" and torch.cuda.is_current_stream_capturing()
    table = _recent_tables.pop((spans, block, device), None)
    if table is None:
        if capturing:
            return None
        rows = [
            (key + 4 * start, query + 4 * start, min(block, count - start))
            for key, query, count in spans
            for start in range(0, count, block)
        ]
        table = torch.tensor(rows, dtype=torch.int64, device=device)
    _recent_tables[spans, block, device] = table
    if len(_recent_tables) > _MOST_RECENT_TABLES:
        _recent_tables.popitem(last=False)
    if capturing:
        _captured_tables[table.data_ptr()] = table
    return table


def launch_ema(chunks: Tensor, momentum: float) -> None:
    launch(ema_kernel, (len(chunks),), chunks, 1.0 - momentum, BLOCK=_block(), num_warps=8)


@operator(mutates=["keys"])
def _ema_update(keys: list[Tensor], queries: list[Tensor], momentum: float) -> None:
    flat_keys, flat_queries = [], []
    for key, query in zip(keys, queries, strict=True):
        if _match_in_memory(key, query):
            flat_keys.append(key)
            flat_queries.append(query)
        else:
            ema_reference_([key], [query], momentum)
    if not flat_keys:
        return
    table = _chunk_table(flat_keys, flat_queries)
    if table is None:
        ema_reference_(flat_keys, flat_queries, momentum)
    else:
        launch_ema(table, momentum)


def _match_in_memory(key: Tensor, query: Tensor) -> bool:
    """Return whether the Triton kernel can treat `key` and `query` as two matching flat arrays.

    Both must be non-empty fp32 tensors, stored without gaps and in the same element order.
    """
    same_form = key.dtype == query.dtype == torch.float32 and key.stride() == query.stride()
    return same_form and key.numel() > 0 and (key.is_contiguous() or is_dense(key))


# Fake tensors have no addresses to put in a chunk table, so the fake version does nothing.
torch.library.register_fake("mocofast::ema_update", lambda keys, queries, momentum: None)
