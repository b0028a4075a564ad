"""Runs a suite's jobs on the workers of a Dask cluster."""
