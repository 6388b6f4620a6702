"""BatchNorm over groups of samples, fused with a ResNet's shortcut, ReLU and max-pool.

Start reading at `layer.py`.
"""
