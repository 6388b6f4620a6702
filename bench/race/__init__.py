"""`ablate race`: training several recipes for equal budgets of time, and comparing accuracy."""
