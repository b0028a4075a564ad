"""The wire formats of model providers. Pure functions."""
