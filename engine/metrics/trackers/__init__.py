"""Experiment trackers: sending a run's metrics to TensorBoard, Weights & Biases or MLflow.

`metrics.jsonl` is the authoritative record, and each tracker mirrors it.
"""
