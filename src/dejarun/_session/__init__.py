"""Starts and finishes runs, for the launcher, the blocks and services alike."""
