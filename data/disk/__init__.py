"""Lists and tables that live on disk, so that memory does not grow with a dataset."""
