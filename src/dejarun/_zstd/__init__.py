"""Zstandard compression, for tapes and for HTTP bodies."""
