"""Everything that needs a GPU, in one command: `python -m mocofast.bench.gpu_check`."""
