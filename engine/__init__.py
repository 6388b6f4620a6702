"""The method, the training loop, checkpoints, evaluation and export."""
