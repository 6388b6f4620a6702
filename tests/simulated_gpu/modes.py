"""The two torch modes that put `cuda` tensors on the CPU and tell the timeline of their use."""

import sys
from collections import deque

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from mocofast.kernels.launch import LAUNCHERS
from tests.simulated_gpu.graph import tensors_in, unsimulated

GPU = torch.device("cuda", 0)
_PLACEMENT = {"device": GPU, "is_cuda": True, "is_cpu": False}
_FROM_HOST_DATA = (torch.tensor, torch.as_tensor)
# The host needs these operations' values, or the size of their results.
_WAITS = {"_local_scalar_dense", "nonzero", "masked_select", "_unique2", "equal", "lift_fresh"}
_INDEXING = {"index", "index_put_", "index_put", "_index_put_impl_"}
_ONLY_ALLOCATES = {"empty", "empty_like", "new_empty", "empty_strided", "new_empty_strided"}
# If gloo's thread dropped the last reference to a collective, it would wait for the GIL while it
# holds its queue's lock. A direct call of the next collective takes the two in the other order.
_LATEST_COLLECTIVES = deque(maxlen=16)


def _names_gpu(device):
    return isinstance(device, str | torch.device) and torch.device(device).type == "cuda"


def _asked_by_torch():
    """torch's own Python passes devices on to C++, so it is told the truth."""
    frame = sys._getframe(1)
    while frame.f_code.co_name in ("__torch_function__", "_to"):
        frame = frame.f_back
    return frame.f_globals.get("__name__", "").startswith(("torch.", "triton."))


class Placement(TorchFunctionMode):
    """Decides, for each call, whether the tensors that it makes are on the device."""

    def __init__(self, timeline, operations):
        self._timeline, self._operations = timeline, operations

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name, timeline = kwargs or {}, getattr(func, "__name__", ""), self._timeline
        on_device = any(timeline.block_of(tensor) for tensor in tensors_in((args, kwargs)))
        if name == "__get__":
            attribute = func.__self__.__name__
            if on_device and attribute in _PLACEMENT and not _asked_by_torch():
                return _PLACEMENT[attribute]
            return func(*args)
        if hasattr(self, f"_{name}") and isinstance(args[0], torch.Tensor):
            with self._operations.placing(on_device):
                return getattr(self, f"_{name}")(*args, **kwargs)
        if _names_gpu(kwargs.get("device")) and name != "_parse_to":
            kwargs, on_device = kwargs | {"device": "cpu"}, True
            if func in _FROM_HOST_DATA:
                return self._to(func(*args, **kwargs), GPU)
        with self._operations.placing(on_device):
            return func(*args, **kwargs)

    def _to(self, tensor, *args, copy=False, **kwargs):
        device, dtype, non_blocking, layout = torch._C._nn._parse_to(*args, **kwargs)
        if args and isinstance(args[0], torch.Tensor) and self._timeline.block_of(args[0]):
            device = GPU
        elif device is not None and device.type == "cpu" and _asked_by_torch():
            device = None  # It read this device from one of our tensors.
        form = {"dtype": dtype or tensor.dtype, "memory_format": layout or torch.preserve_format}
        on_device = self._timeline.block_of(tensor) is not None
        if device is not None and device.type == "meta":
            return tensor.to(device, **form)
        if device is None or _names_gpu(device) == on_device:
            return tensor.to(**form, copy=copy)
        with unsimulated():
            target = torch.empty_like(tensor, **form)
        if not on_device:
            self._timeline.allocate(target, self._timeline.current_stream())
        return target.copy_(tensor, non_blocking=non_blocking)

    def _cpu(self, tensor):
        return self._to(tensor, "cpu")

    def _tolist(self, tensor):
        return self._cpu(tensor).tolist()

    def _numpy(self, tensor):
        if self._timeline.block_of(tensor):
            raise TypeError("can't convert cuda:0 device type tensor to numpy")
        return tensor.numpy()

    def ___array__(self, tensor, dtype=None):
        return self._numpy(tensor).astype(dtype or self._numpy(tensor).dtype, copy=False)

    def ___deepcopy__(self, tensor, memo):
        return tensor.detach().clone().requires_grad_(tensor.requires_grad)

    def _pin_memory(self, tensor):
        return tensor.clone()


class Operations(TorchDispatchMode):
    """Runs each operation at once, and notes what it read and wrote on which stream."""

    def __init__(self, timeline):
        super().__init__()
        self._timeline, self._placing = timeline, False
        self.placement = Placement(timeline, self)

    def placing(self, on_device):
        return _Placing(self, on_device)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs, timeline = kwargs or {}, self._timeline
        name, inputs = func.overloadpacket.__name__, tensors_in((args, kwargs))
        on_host = [tensor for tensor in inputs if not timeline.block_of(tensor)]
        uses_device = len(on_host) < len(inputs)
        if name == "lift_fresh":  # Python's numbers become a tensor.
            uses_device = self._placing and args[0].ndim > 0
        elif func.is_view or func.namespace == "profiler":
            uses_device = False
        elif not inputs:
            uses_device = self._placing
        if not uses_device:
            return func(*args, **kwargs)

        with timeline.lock:
            if func._schema.name in LAUNCHERS:
                return self._run_launcher(func, args, kwargs)
            waits = self._makes_host_wait(name, args, kwargs, on_host)
            stream = timeline.current_stream()
            if waits and stream.capture:
                stream.synchronize()  # Which a capture forbids.
            result = _run(func, args, kwargs)
            writes = _written(func, args, kwargs)
            fresh = [t for t in tensors_in(result) if not any(t is each for each in writes)]
            for tensor in fresh:
                timeline.allocate(tensor, stream)
            if name not in _ONLY_ALLOCATES:
                timeline.access(name, inputs, writes + fresh)
                if stream.capture:
                    stream.capture.add_node(_run, (func, args, kwargs), result, writes)
                    stream.capture.holds_collectives |= func.namespace == "c10d"
            if waits:
                stream.synchronize()
            return result

    def _makes_host_wait(self, name, args, kwargs, on_host):
        """Also refuses what CUDA refuses: an operation on tensors of both devices."""
        if name == "copy_" and on_host:
            non_blocking = len(args) > 2 and args[2]
            return not non_blocking or self._timeline.current_stream().capture is not None
        if name in _INDEXING and self._timeline.block_of(args[0]):
            masks = [index for index in tensors_in(args[1]) if index.dtype == torch.bool]
            return bool(masks) or any(tensor.ndim for tensor in on_host)
        if name != "lift_fresh" and any(tensor.ndim and tensor.numel() for tensor in on_host):
            raise RuntimeError(f"Expected all tensors of {name} to be on the same device")
        return name in _WAITS

    def _run_launcher(self, func, args, kwargs):
        """Its Python runs only in a capture, and its kernels in each replay."""
        self._timeline.access(func._schema.name, [], _written(func, args, kwargs))
        with self, self.placement, torch._C._EnableTorchFunction():
            return LAUNCHERS[func._schema.name](*args, **kwargs)


class _Placing:
    def __init__(self, operations, on_device):
        self._operations, self._on_device = operations, on_device

    def __enter__(self):
        self._before, self._operations._placing = self._operations._placing, self._on_device

    def __exit__(self, *error):
        self._operations._placing = self._before


def _run(func, args, kwargs):
    result = func(*args, **kwargs)
    if func.namespace == "c10d":
        work = result[-1] if isinstance(result, tuple) else result
        _LATEST_COLLECTIVES.append(work)
        torch.distributed.Work.unbox(work).wait()
    return result


def _written(func, args, kwargs):
    if func.namespace == "c10d":  # Their schemas do not say so.
        return tensors_in(args[0])
    specs = func._schema.arguments
    values = dict(zip((spec.name for spec in specs), args, strict=False)) | kwargs
    written = [spec.name for spec in specs if spec.alias_info and spec.alias_info.is_write]
    if func.overloadpacket.__name__ == "native_batch_norm":
        written += ["running_mean", "running_var"]
    return tensors_in([values.get(name) for name in written])


def simulate_kernel(timeline, interpret):
    """A replacement for the interpreter's launch, `interpret`."""

    def run(kernel, args, constants):
        interpret(kernel, *args, **constants)

    def launch(kernel, *args, **constants):
        with unsimulated(), timeline.lock:
            if not all(timeline.block_of(tensor) for tensor in tensors_in(args)):
                raise ValueError("Pointer argument cannot be accessed from Triton (cpu tensor?)")
            timeline.access(kernel.fn.__name__, tensors_in(args), _fresh(timeline, args))
            run(kernel, args, constants)
            if capture := timeline.current_stream().capture:
                capture.add_node(run, (kernel, args, constants), [], [])

    return launch


def _fresh(timeline, args):
    """A kernel's outputs are those of its arguments that nothing has used yet."""
    return [tensor for tensor in tensors_in(args) if not timeline.block_of(tensor).last_use]
