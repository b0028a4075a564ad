"""`multiprocessing` and `ProcessPoolExecutor`. The result of each job is taped, and a replay starts no worker."""
