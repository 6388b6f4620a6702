"""A dataset's index: the memory-mapped list of its images, their locations and their labels.

This package builds, stores, caches and reads indexes.
"""
