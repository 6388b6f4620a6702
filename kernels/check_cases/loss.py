"""The start-up check case for the InfoNCE kernel, which computes the loss against the queue."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F

from mocofast.kernels.check_cases.case import FP32_TOLERANCE, TOLERANCE, Case, Noise
from mocofast.kernels.comparison import Expected, Tensors
from mocofast.kernels.info_nce import GroupIds, info_nce_reference, info_nce_with_top1


@dataclass(frozen=True, kw_only=True)
class InfoNceCase(Case):
    kernel = "info_nce"
    # The temperature is so low that one matching key weighs about as much as all the rest of the
    # queue.
    _TEMPERATURE = 0.05
    _LOGITS_AT_ONCE = 1 << 24

    queries: int
    negatives: int
    dim: int
    dtype: torch.dtype
    has_groups: bool = False

    def make_inputs(self, noise: Noise) -> Tensors:
        # The vectors share a centre, since keys that point in all directions would cancel and leave
        # no trace in the gradient.
        centre = 1 + noise(self.dim).abs()
        q = centre + 2 * noise(self.queries, self.dim)
        # The columns are reversed because the noise repeats, and an accidental copy of a query in
        # the queue would tie with that query's positive key.
        queue = centre + 2 * noise(self.negatives, self.dim).flip(1)
        k = q.clone()
        # Every second key is random, so that only about half of the queries score a top-1 hit.
        k[::2] = noise(*k[::2].shape)
        # The queries with a random key each get a copy (twin) in the queue. The twins reach to the
        # queue's very end, or a tile that the kernel skipped would not show.
        twins = q[::2][: self.negatives]
        apart = self.negatives // len(twins)
        queue[self.negatives - 1 - apart * (len(twins) - 1) :: apart] = twins
        vectors = {"q": q, "k": k, "queue": queue}
        inputs = {name: F.normalize(rows).to(self.dtype) for name, rows in vectors.items()}
        if self.has_groups:  # Every third twin is put in its query's group of related images.
            of_queries, of_queue = (
                torch.arange(len(t), device=noise.device).int() for t in (q, queue)
            )
            of_queries, of_queue = of_queries % 7 - 1, of_queue % 7 - 1
            of_queue[self.negatives - 1 - apart * (len(twins) - 1) :: 3 * apart] = of_queries[::2][
                : len(twins) : 3
            ]
            inputs |= {"query groups": of_queries, "queue groups": of_queue}
        return inputs

    def run(self, inputs: Tensors) -> Tensors:
        q = inputs["q"].detach().requires_grad_()
        vectors, groups = (q, inputs["k"], inputs["queue"]), self._groups(inputs, slice(None))
        loss, top1 = info_nce_with_top1(*vectors, self._TEMPERATURE, True, groups)
        return {"loss": loss.detach(), "top-1": top1, "gradient": torch.autograd.grad(loss, q)[0]}

    def _groups(self, inputs: Tensors, rows: slice) -> GroupIds | None:
        return (inputs["query groups"][rows], inputs["queue groups"]) if self.has_groups else None

    def expect(self, inputs: Tensors, outputs: Tensors) -> dict[str, Expected]:
        # The reference runs in float64, which none of the caller's settings can turn into TF32.
        q, k, queue = (inputs[name].double() for name in ("q", "k", "queue"))
        q.requires_grad_()
        sums, rows = q.new_zeros(2), max(1, self._LOGITS_AT_ONCE // self.negatives)
        for some in (slice(start, start + rows) for start in range(0, len(q), rows)):
            groups = self._groups(inputs, some)
            found = info_nce_reference(q[some], k[some], queue, self._TEMPERATURE, groups)
            scores = torch.stack(found) * len(q[some]) / len(q)
            scores[0].backward()
            sums += scores.detach()
        assert q.grad is not None
        return {
            "loss": Expected(sums[0], FP32_TOLERANCE),
            "top-1": Expected(sums[1], FP32_TOLERANCE),
            "gradient": Expected(q.grad, TOLERANCE[self.dtype]),
        }
