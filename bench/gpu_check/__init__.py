"""The GPU check, which runs all tests and benchmarks that need a real GPU.

Start it with `python -m mocofast.bench.gpu_check`.
"""
