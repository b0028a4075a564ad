"""redis-py, cut above its pool: a command or a pipeline is a step, and connections exist only on the live side.

Clients are shared between runs, so nothing of a run is kept on one.
"""
