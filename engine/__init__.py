"""The engine: pretraining methods, the training loop, checkpoints, evaluation and export."""
