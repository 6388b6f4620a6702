"""The data pipeline: it reads datasets, samples batches, and decodes and augments their images."""
