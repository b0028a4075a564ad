"""Answers calls from a tape, and notes how the program differs from it."""
