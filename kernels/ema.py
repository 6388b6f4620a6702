"""The momentum update of the key encoder, in one launch for all parameters."""

from collections.abc import Iterable
from functools import lru_cache

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch._prims_common import is_non_overlapping_and_dense_or_false as is_dense

from mocofast.kernels.dispatch import uses_triton
from mocofast.kernels.launch import launch, operator, tile


def ema_definition_(keys: list[Tensor], queries: list[Tensor], momentum: float) -> None:
    for key, query in zip(keys, queries, strict=True):
        key.lerp_(query, 1 - momentum)


@torch.no_grad()
def ema_update_(
    key_params: Iterable[Tensor], query_params: Iterable[Tensor], momentum: float
) -> None:
    """Set `key = momentum * key + (1 - momentum) * query` in place, for each pair of tensors."""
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
        if key.dtype not in (torch.float32, torch.float64):
            raise ValueError(f"key {position} is {key.dtype}, which loses the update: use float32")
    if keys and uses_triton("ema", keys[0]):
        _ema_update(keys, queries, momentum)
    else:
        queries = [query.to(key.dtype) for key, query in zip(keys, queries, strict=True)]
        ema_definition_(keys, queries, momentum)


@triton.jit
def ema_kernel(chunks: tl.tensor, rate: tl.tensor, BLOCK: tl.constexpr) -> None:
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
        key = tl.load(keys + lanes, inside)
        tl.store(keys + lanes, key + rate * (tl.load(queries + lanes, inside) - key), inside)


def _block() -> int:
    return tile(4096, 1 << 16)


@lru_cache(maxsize=64)
def _chunk_table(
    spans: tuple[tuple[int, int, int], ...], block: int, device: torch.device
) -> Tensor:
    """One row per program: key address, query address, element count."""
    rows = [
        (key + 4 * start, query + 4 * start, min(block, count - start))
        for key, query, count in spans
        for start in range(0, count, block)
    ]
    return torch.tensor(rows, dtype=torch.int64, device=device)


def launch_ema(chunks: Tensor, momentum: float) -> None:
    launch(ema_kernel, (len(chunks),), chunks, 1.0 - momentum, BLOCK=_block(), num_warps=8)


@operator(mutates=["keys"])
def _ema_update(keys: list[Tensor], queries: list[Tensor], momentum: float) -> None:
    pairs = []
    for key, query in zip(keys, queries, strict=True):
        if key.dtype != torch.float32 or not (key.is_contiguous() or is_dense(key)):
            ema_definition_([key], [query.to(key.dtype)], momentum)
        elif query.stride() != key.stride() or query.dtype != key.dtype:
            pairs.append((key, torch.empty_like(key).copy_(query)))
        else:
            pairs.append((key, query))
    spans = tuple((k.data_ptr(), q.data_ptr(), k.numel()) for k, q in pairs if k.numel())
    if spans:
        launch_ema(_chunk_table(spans, _block(), keys[0].device), momentum)


# Fake tensors have no addresses to tabulate.
torch.library.register_fake("mocofast::ema_update", lambda keys, queries, momentum: None)
