"""Reads other tools' recordings, traces and logs, and writes them as tapes."""
