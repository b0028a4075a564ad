"""A help desk in two packages, with skills that are found at start-up and workers on a queue."""
