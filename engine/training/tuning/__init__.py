"""Timing the ways to compute a step on the user's own device, and remembering the fastest."""
