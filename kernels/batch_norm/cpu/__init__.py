"""The layer for a CPU: `passes.cpp`, built on first use. Start at `layer.py`."""
