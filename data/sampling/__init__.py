"""Choosing each step's images and their random augmentation parameters. No file is read here."""
