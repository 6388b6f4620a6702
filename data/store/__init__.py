"""Reading files from disks, buckets and web servers, with retries and a cache on the local disk."""
