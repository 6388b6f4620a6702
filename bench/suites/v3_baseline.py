"""A MoCo v3 training step with a ViT, in stock PyTorch and timm, as a baseline for benchmarks.

It comes in the forms "paper", "eager" and "tuned", like the MoCo v2 step in `baselines.py`.
"""

from collections.abc import Callable
from copy import deepcopy
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mocofast.bench.suites.baselines import foreach_momentum_update, loop_momentum_update
from mocofast.engine.config import Config
from mocofast.engine.models.encoder import Encoder
from mocofast.engine.runtime.plan import Runtime


class StockV3Step:
    """A MoCo v3 training step built from torch's and timm's own modules, used as a baseline.

    It runs on random images that are already normalised.
    """

    def __init__(
        self,
        config: Config,
        runtime: Runtime,
        as_in_paper: bool,
        compile: Callable[[Any], Any] | None = None,
    ) -> None:
        self._moco, self._as_in_paper, self._runtime = config.moco, as_in_paper, runtime
        device = runtime.device
        self.encoder = Encoder(config).to(device)
        self._query = nn.Sequential(self.encoder.backbone, self.encoder.head)
        self.key = deepcopy(self._query).requires_grad_(False)
        self._pairs: tuple[list[Tensor], list[Tensor]] = (
            list(self.key.parameters()),
            list(self._query.parameters()),
        )
        self._optimizer = torch.optim.AdamW(
            [parameter for parameter in self.encoder.parameters() if parameter.requires_grad],
            lr=config.optim.lr,
            weight_decay=config.optim.weight_decay,
            fused=None if as_in_paper else True,
            capturable=device.type == "cuda" and not as_in_paper,
        )
        shape = config.train.batch_size, 3, config.data.image_size, config.data.image_size
        self.views = [torch.randn(shape, device=device) for _ in range(2)]
        self._own_keys = torch.arange(shape[0], device=device)
        self._loss = compile(self._forward) if compile else self._forward

    def _forward(self) -> Tensor:
        temperature = self._moco.temperature
        with self._runtime.autocast():  # The authors' code has mixed precision too.
            with torch.no_grad():
                keys = [F.normalize(self.key(view)) for view in reversed(self.views)]
            queries = [F.normalize(self.encoder.predictor(self._query(v))) for v in self.views]
            losses = [
                F.cross_entropy(q @ k.T / temperature, self._own_keys)
                for q, k in zip(queries, keys, strict=True)
            ]
        return 2 * temperature * (losses[0] + losses[1])

    def __call__(self) -> Tensor:
        loss = self._loss()
        loss.backward()
        self._optimizer.step()
        self._optimizer.zero_grad()
        update = loop_momentum_update if self._as_in_paper else foreach_momentum_update
        update(*self._pairs, self._moco.momentum)
        detached: Tensor = loss.detach()
        return detached
