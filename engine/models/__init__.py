"""The networks: backbone, projection head and their input's normalisation."""
