"""From gradients to new weights: flat buffers, the sum over ranks, SGD and schedules."""
