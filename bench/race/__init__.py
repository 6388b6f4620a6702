"""`ablate race`: recipes at several budgets of time, and the accuracy that each reaches."""
