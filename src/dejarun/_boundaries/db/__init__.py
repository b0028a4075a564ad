"""Database drivers. A statement or a command is a step, and a replay needs no server."""
