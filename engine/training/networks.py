"""Setting up a pretraining method on a device: its encoders, any live teacher, and its state."""

import torch
from torch import Tensor, nn

from mocofast.base.errors import UsageError
from mocofast.data.cache.room import DEVICE_SHARE, memory_of
from mocofast.data.labels.groups import ALONE
from mocofast.engine.config import Config
from mocofast.engine.flat_encoder import FlatEncoder
from mocofast.engine.methods.method import Queue
from mocofast.engine.models.encoder import Encoder
from mocofast.engine.models.frozen import frozen_copy
from mocofast.engine.models.normalize import Normalize
from mocofast.engine.runtime.plan import Runtime
from mocofast.engine.teacher.network import TeacherNetwork
from mocofast.kernels.info_nce import info_nce_with_top1
from mocofast.kernels.side_stream import SideStream


class Networks:
    """A pretraining method's encoders, live teacher and state (such as its queue), on a device.

    `encoders` holds the "query" encoder, and the momentum encoder as "key" if the method has one.
    """

    def __init__(self, encoder: Encoder, config: Config, runtime: Runtime, samples: int) -> None:
        self.config, self.runtime, self.method = config, runtime, config.moco.method(config)
        _require_room(config, runtime, samples)
        self.encoders = {"query": FlatEncoder(encoder, config, runtime, trained=True)}
        if self.method.keys_from == "momentum encoder":
            self.encoders["key"] = FlatEncoder(encoder, config, runtime, trained=False)
        self.key_stream = SideStream(enabled=runtime.choices.key_stream)
        self.normalize = Normalize(*config.normalisation, runtime.dtype, runtime.device)
        self.teacher = None
        if self.method.teacher == "live":
            self.teacher = TeacherNetwork(config, runtime, gives_patches=self.method.dense)
            if runtime.choices.teacher == "compiled":
                self.teacher.compile()
        self.info_nce = info_nce_with_top1
        if runtime.choices.info_nce == "compiled":
            self.info_nce = torch.compile(info_nce_with_top1, fullgraph=True, dynamic=False)

        ranks, batch = runtime.ranks, config.train.batch_size
        at_a_time = config.images_at_a_time(ranks.size)
        starts = range(0, batch // ranks.size, at_a_time)
        self.micro_batches = [slice(start, start + at_a_time) for start in starts]
        # For each of this rank's images, its position in the global batch.
        self.positions = torch.arange(batch, device=runtime.device)[ranks.share(batch)]

        # The state is drawn on the host, so that a seed gives the same values on any device.
        self.method.setup(samples)
        self.state: dict[str, Tensor] = {}  # The method's tensors, by their names in a checkpoint.
        for name, value in list(vars(self.method).items()):
            self._move_to_device(name, value)

    def _move_to_device(self, name: str, value: object) -> None:
        device = self.runtime.device
        if isinstance(value, nn.Module):
            setattr(self.method, name, frozen_copy(value, device, self.runtime.weights_dtype))
        elif isinstance(value, Tensor):
            if value.requires_grad:
                raise UsageError(f"`{name}` would not be trained. Make it a part of the heads.")
            self.state[name] = self._on_device(value)
            setattr(self.method, name, self.state[name])
        elif isinstance(value, Queue):
            value.keys, value.oldest = (
                value.keys.to(device, self.runtime.dtype),
                value.oldest.to(device),
            )
            self.state |= {name: value.keys, f"{name}_oldest": value.oldest}
            if self.config.data.group_column:
                value.groups = value.oldest.new_full((len(value.keys),), ALONE, dtype=torch.int32)
                self.state[f"{name}_groups"] = value.groups

    def _on_device(self, tensor: Tensor) -> Tensor:
        dtype = self.runtime.weights_dtype if tensor.is_floating_point() else tensor.dtype
        return tensor.detach().to(self.runtime.device, dtype, copy=True)


def _require_room(config: Config, runtime: Runtime, samples: int) -> None:
    """Raise `UsageError` if the queue or memory bank of negatives would take too much memory.

    It is created on the host and kept on the device, so it must fit both. It may take only a share
    of their memory, since saving a checkpoint briefly holds two more copies.
    """
    moco, is_bank = config.moco, config.moco.method.negatives == "bank"
    rows = samples if is_bank else moco.queue_size
    needed = rows * moco.dim * runtime.weights_dtype.itemsize
    budget = DEVICE_SHARE * min(memory_of(runtime.device), memory_of(torch.device("cpu")))
    if moco.stores_negatives and needed > budget:
        what = "A memory bank" if is_bank else "A queue"
        remedy = "Use --moco.mechanism moco" if is_bank else "Lower moco.queue_size"
        raise UsageError(
            f"{what} of {rows:,} x {moco.dim} takes {needed / 1e9:.1f} GB on each rank, and "
            f"may use {budget / 1e9:.1f} GB. {remedy}, or lower moco.dim."
        )
