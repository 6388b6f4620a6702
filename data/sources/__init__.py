"""Which files a dataset has, their bytes, and what replaces an unusable one."""
