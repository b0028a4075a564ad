"""Absorbs the writes that only keep a run's books, and keeps later reads from being stale. See docs/forks.md."""
