"""Follows code that has moved to another module since a tape was recorded, so that a move alone is no difference.

A tape names modules in the keys of clock reads and waits, in stored classes, in the names of functions, and in the
digests of code that a replay does not run. It holds no source, so each is traced from what the project holds now.
"""
