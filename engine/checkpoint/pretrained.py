"""Trained weights with the config that describes them, whatever file they came from."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from mocofast.engine.config import Config
from mocofast.engine.models.encoder import Encoder


@dataclass(frozen=True)
class Pretrained:
    config: Config
    tensors: Mapping[str, Tensor]  # Under a checkpoint's names.
    epochs_done: int = 0

    def weights(self, role: str = "query") -> dict[str, Tensor]:
        return with_prefix_removed(self.tensors, f"{role}.")

    def encoder(self, role: str = "query") -> Encoder:
        """On the CPU, in fp32 and in eval mode."""
        with torch.device("meta"):  # So that no random numbers are drawn.
            encoder = Encoder(self.config.model, self.config.moco.dim)
        encoder.to_empty(device="cpu")
        # Training does not count batches, so checkpoints lack BatchNorm's counters.
        counters = [name for name in encoder.state_dict() if name.endswith("num_batches_tracked")]
        encoder.load_state_dict(dict.fromkeys(counters, torch.tensor(0)) | self.weights(role))
        return encoder.eval()


def with_prefix_removed(tensors: Mapping[str, Tensor], prefix: str) -> dict[str, Tensor]:
    """Only the tensors that have the prefix."""
    return {name.removeprefix(prefix): t for name, t in tensors.items() if name.startswith(prefix)}
