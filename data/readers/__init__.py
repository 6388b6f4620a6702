"""Each kind of dataset, read as a sequence of records in an order that never varies."""
