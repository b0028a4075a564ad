"""Turns tapes and results into text for a terminal, a pull request or a CI server."""
