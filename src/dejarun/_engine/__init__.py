"""Recorder, player, lanes, order and seal. Knows no SDK."""
