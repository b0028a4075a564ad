"""Logs that hold a conversation, message by message."""
