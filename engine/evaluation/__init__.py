"""Evaluating and using a trained backbone: kNN, linear probes, fine-tuning and predictions."""
