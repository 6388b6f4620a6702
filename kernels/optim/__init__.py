"""The optimizers. Each also moves the key encoder and writes the 16-bit weights, in its pass."""
