"""From gradients to new weights: the sum over ranks, the optimizers and the schedules."""
