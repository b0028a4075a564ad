"""The standard library's sqlite3."""
