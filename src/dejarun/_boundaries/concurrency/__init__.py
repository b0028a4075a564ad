"""Threads, locks, event loops and signals: all that decides the order of a run."""
