"""The store over time: its index, its copy on S3, searching, scrubbing, retention and erasure."""
