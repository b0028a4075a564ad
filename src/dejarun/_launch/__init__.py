"""Starts a command under the engine, and hears how it went.

`hook/sitecustomize.py` and `inside.py` run in the program's process. All the rest runs in the launcher.
"""
