"""Fused optimizer kernels: SGD, LARS, AdamW and Muon.

In the pass that updates the weights, each also applies the key encoder's momentum update and writes
the 16-bit copies of the weights.
"""
