"""The loss against the queue."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F

from mocofast.kernels.check_cases.case import (
    FP32_TOLERANCE,
    TOLERANCE,
    Case,
    Expected,
    Noise,
    Tensors,
)
from mocofast.kernels.info_nce import info_nce_reference, info_nce_with_top1


@dataclass(frozen=True, kw_only=True)
class InfoNceCase(Case):
    kernel = "info_nce"
    _TEMPERATURE = 0.05  # So low that one vector weighs about as much as a whole queue.
    _LOGITS_AT_ONCE = 1 << 24

    queries: int
    negatives: int
    dim: int
    dtype: torch.dtype

    def make_inputs(self, noise: Noise) -> Tensors:
        # Keys in all directions would cancel, and leave no trace in the gradient.
        centre = 1 + noise(self.dim).abs()
        q = centre + 2 * noise(self.queries, self.dim)
        # Reversed, since the noise repeats: a query's twin in the queue would tie with its key.
        queue = centre + 2 * noise(self.negatives, self.dim).flip(1)
        k = q.clone()
        k[::2] = noise(*k[::2].shape)  # So that about half of the queries find their key.
        # The others find a twin in the queue, up to its very end, or a lost tile would not show.
        twins = q[::2][: self.negatives]
        apart = self.negatives // len(twins)
        queue[self.negatives - 1 - apart * (len(twins) - 1) :: apart] = twins
        vectors = {"q": q, "k": k, "queue": queue}
        return {name: F.normalize(rows).to(self.dtype) for name, rows in vectors.items()}

    def run(self, inputs: Tensors) -> Tensors:
        q = inputs["q"].detach().requires_grad_()
        loss, top1 = info_nce_with_top1(q, inputs["k"], inputs["queue"], self._TEMPERATURE, True)
        return {"loss": loss.detach(), "top-1": top1, "gradient": torch.autograd.grad(loss, q)[0]}

    def expect(self, inputs: Tensors, outputs: Tensors) -> dict[str, Expected]:
        # In float64, which no setting of the caller's turns into TF32.
        q, k, queue = (tensor.double() for tensor in inputs.values())
        q.requires_grad_()
        sums, rows = q.new_zeros(2), max(1, self._LOGITS_AT_ONCE // self.negatives)
        for some_q, some_k in zip(q.split(rows), k.split(rows), strict=True):
            scores = torch.stack(info_nce_reference(some_q, some_k, queue, self._TEMPERATURE))
            scores = scores * len(some_q) / len(q)
            scores[0].backward()
            sums += scores.detach()
        assert q.grad is not None
        return {
            "loss": Expected(sums[0], FP32_TOLERANCE),
            "top-1": Expected(sums[1], FP32_TOLERANCE),
            "gradient": Expected(q.grad, TOLERANCE[self.dtype]),
        }
