"""Distributed training: connecting a job's processes (ranks), and exchanging data between them."""
