"""Writes a tape in another tool's format."""
