"""The profilers `profile` and `profile_loader`, which find a training job's bottleneck.

They also find its cause, and measure which remedies help.
"""
