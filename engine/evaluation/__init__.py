"""Judging a backbone: features, kNN, the linear probe and fine-tuning."""
