"""The benchmarks and their baselines, which `mocofast bench` runs under pytest-benchmark."""
