"""The tuner, which times alternative ways to compute a step and stores the fastest for a device."""
