"""Worker processes and threads, and the memory that they share."""
