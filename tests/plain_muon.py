"""The oracle for Muon: one tensor at a time, with the iteration applied to singular values."""

import torch


class PlainMuon:
    def __init__(self, weights, lr, weight_decay, vector_scale):
        self.lr, self.weight_decay, self.vector_scale = lr, weight_decay, vector_scale
        self.velocities = {weight: torch.zeros_like(weight) for weight in weights}

    @torch.no_grad()
    def step(self):
        for weight, velocity in self.velocities.items():
            velocity.mul_(0.9).add_(weight.grad)
            if weight.ndim == 1 or len(weight) == 1:
                weight -= self.lr * self.vector_scale * velocity
                continue
            direction = (weight.grad + 0.9 * velocity).flatten(1)
            u, s, vt = torch.linalg.svd(direction, full_matrices=False)
            s = s / max(s.norm(), 1e-7)
            for _ in range(4):
                s = 3.4445 * s - 4.7750 * s**3 + 2.0315 * s**5
            rows, columns = direction.shape
            update = max(1, rows / columns) ** 0.5 * (u * s) @ vt
            weight -= self.lr * (update.view(weight.shape) + self.weight_decay * weight)
