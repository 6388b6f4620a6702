"""The networks: backbones, projection heads, and the normalisation of their input images."""
