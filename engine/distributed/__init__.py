"""The processes of a job, and what they send each other."""
