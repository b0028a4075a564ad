"""Recordings of HTTP, which can be replayed."""
