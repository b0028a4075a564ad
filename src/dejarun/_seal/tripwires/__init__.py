"""Patches that show the seal the ways to reach the world that raise no audit event."""
