"""Starts a command under the engine, and hears how it went.

`child/` runs in the program's process. All the rest runs in the launcher.
"""
