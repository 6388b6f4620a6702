"""Turning gradients into new weights: the sum over ranks, the optimizers and their schedules."""
