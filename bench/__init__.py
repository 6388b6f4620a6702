"""Benchmarks beside their baselines, the audit of a step, and the bottleneck profiler."""
