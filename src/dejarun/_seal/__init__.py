"""Stops a replay from reaching the world by a way that no boundary covers."""
