"""The fused BatchNorm layer for a CPU, written in C++ and compiled on first use.

Start reading at `layer.py`, which calls `passes.cpp`.
"""
