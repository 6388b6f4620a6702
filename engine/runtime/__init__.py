"""How a run uses its hardware: precision, kernels and the CUDA graph."""
