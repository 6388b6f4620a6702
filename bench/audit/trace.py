"""Counting the costs of code that runs on fake tensors.

The costs are host synchronisations, kernel launches, bytes moved, FLOPs and collectives.
"""

import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

from mocofast.bench.audit.machine_code import Uses, Variant, add_launch
from mocofast.kernels.launch import LAUNCHERS, Launch, observe_launches

# Each of these makes the host wait for the GPU: to read a value, to learn a shape, or to upload.
_HOST_READS = {"item", "tolist", "numpy", "cpu", "__bool__", "__float__", "__int__", "__index__"}
_HOST_WAITS = {"_local_scalar_dense", "nonzero", "masked_select", "_unique2", "equal", "lift_fresh"}
_FREE = {
    *("empty", "empty_like", "new_empty", "empty_strided", "new_empty_strided"),
    *("_unsafe_view", "promote_types"),
}
_OVERWRITES_FIRST = {"copy_", "_foreach_copy_", "fill_", "zero_"}
# These library kernels read their first arguments twice. Each value says how many arguments.
_READ_TWICE = {"native_batch_norm": 1, "native_batch_norm_backward": 2, "convolution_backward": 1}


@dataclass
class Trace:
    """The costs counted while some code ran: host waits, launches, bytes, FLOPs and collectives.

    The byte counts assume no cache: each pass reads every operand once and writes every result
    once.
    """

    host_waits: list[str] = field(default_factory=list)
    launches: Counter[str] = field(default_factory=Counter)
    moved: Counter[str] = field(default_factory=Counter)  # Bytes read and written, by operation.
    # Only convolutions and matrix products count.
    flops: Counter[str] = field(default_factory=Counter)
    collectives: list[tuple[str, int]] = field(default_factory=list)  # Each one's name and bytes.
    variants: dict[Variant, Uses] = field(default_factory=dict)  # The Triton kernels launched.
    moved_by_variant: Counter[str] = field(default_factory=Counter)
    received_images: int = 0  # The bytes of images that the all-to-all brought from other ranks.
    peak_bytes: int = 0

    def count(self, name: str, moved: int, flops: int) -> None:
        self.launches[name] += 1
        self.moved[name] += moved
        self.flops[name] += flops

    def count_triton(self, launch: Launch, updated: Any) -> None:
        """Add one Triton launch to the counts.

        `updated` holds the tensors that it changes in place. They count twice, as read and as
        written.
        """
        variant, moved = add_launch(self.variants, launch), _bytes((launch.args, updated))
        self.moved_by_variant[str(variant)] += moved
        self.count(variant.name, moved, launch.flops)


def _bytes(values: Any) -> int:
    tensors = (leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor))
    return sum(min(t.numel() * t.itemsize, t.untyped_storage().nbytes()) for t in tensors)


class _HostReads(TorchFunctionMode):
    """A torch function mode that records calls which would make the host wait for the GPU.

    It works above the dispatcher, because `.cpu()` on a fake CPU tensor never gets that far.
    """

    def __init__(self, trace: Trace) -> None:
        self._trace = trace

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name in _HOST_READS:
            self._trace.host_waits.append(name)
            return _stand_in(name, args[0])
        if name == "to" and _is_blocking_transfer(*args, **kwargs):
            self._trace.host_waits.append(name)
        waits_before = len(self._trace.host_waits)
        result = func(*args, **kwargs)
        if name == "as_tensor" and "device" not in kwargs:
            del self._trace.host_waits[waits_before:]  # This tensor stays on the host.
        return result


def _is_blocking_transfer(_: Tensor, *args: Any, **kwargs: Any) -> bool:
    """Return whether `Tensor.to` with these arguments could be a blocking host-device copy.

    In the audit, all tensors are on the CPU. So any call that names a device counts, unless it is
    `non_blocking` or is made by torch itself.
    """
    if sys._getframe(2).f_globals["__name__"].startswith("torch."):
        return False  # torch's optimizers move a scalar to the device that it is already on.
    names_device = any(isinstance(v, str | torch.device) for v in (*args, *kwargs.values()))
    return names_device and not kwargs.get("non_blocking")


def _stand_in(name: str, tensor: Tensor) -> Any:
    """Return a made-up result for a read of a fake tensor's value, such as `item` or `tolist`.

    Fake tensors have no values, and the made-up one lets the traced code carry on.
    """
    values: dict[str, Any] = {"cpu": tensor, "__bool__": True, "__float__": 1.0, "tolist": [1.0]}
    return values.get(name, 1)


class _Operations(TorchDispatchMode):
    """A dispatch mode that adds each torch operation, Triton launch and collective to a trace."""

    def __init__(self, trace: Trace) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._trace = trace

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name, trace = kwargs or {}, func.overloadpacket.__name__, self._trace
        written = [
            value
            for spec, value in zip(func._schema.arguments, args, strict=False)
            if spec.alias_info and spec.alias_info.is_write
        ]
        launcher: Callable[..., Any] | None = LAUNCHERS.get(func._schema.name)
        if launcher:
            launches: list[Launch] = []
            with self, observe_launches(launches.append):
                result = launcher(*args, **kwargs)
            for launch in launches:
                trace.count_triton(launch, updated=written if launch is launches[-1] else ())
            return result
        if name in _HOST_WAITS:
            trace.host_waits.append(name)
        result = func(*args, **kwargs)
        if func.namespace == "c10d":
            trace.collectives.append((name.strip("_"), _bytes(args[0])))
            if name == "alltoall_base_":
                rows, from_each_rank = args[0], args[3]
                from_other_ranks = sum(from_each_rank[1:])
                trace.received_images += _bytes(rows) // len(rows) * from_other_ranks
        elif func.namespace == "aten" and not func.is_view and name not in _FREE:
            read = args[1:] if name in _OVERWRITES_FIRST else args
            read_again = args[: _READ_TWICE.get(name, 0)]
            formula = flop_registry.get(func.overloadpacket)
            flops = formula(*args, **kwargs, out_val=result) if formula else 0
            trace.count(name, _bytes(read) + _bytes(read_again) + _bytes(written or result), flops)
        return result


@contextmanager
def tracing() -> Iterator[Trace]:
    """Yield a `Trace` that counts the costs of the code in the block, which runs as rank 0.

    Enter this context inside a `FakeTensorMode`.
    """
    trace = Trace()
    with _HostReads(trace), _Operations(trace):
        yield trace
