"""Readers that list each kind of dataset as one record per image, in a deterministic order."""
